"""Functions of symmetric matrices, and their derivatives at close and repeated eigenvalues."""

import mpmath
import numpy as np
import pytest
import scipy.linalg
import torch
from torch.autograd import gradcheck, gradgradcheck

from riemtorch import linalg
from tests.support.catalogue import assert_close, each

FUNCTIONS = {
    "exp": (linalg.sym_expm, mpmath.exp),
    "log": (linalg.sym_logm, mpmath.log),
    "sqrt": (linalg.sym_sqrtm, mpmath.sqrt),
    "inverse": (linalg.sym_invm, lambda t: 1 / t),
    "inverse-sqrt": (linalg.sym_inv_sqrtm1, lambda t: t**-0.5),
    "any": (lambda x: linalg.sym_funcm(x, torch.atan), mpmath.atan),
}
every_function = each("function, scalar", FUNCTIONS)


def with_eigenvalues(*values, dtype=torch.float64):
    basis = torch.linalg.qr(torch.randn(len(values), len(values), dtype=dtype)).Q
    x = basis * torch.tensor(values, dtype=dtype) @ basis.mH
    return (x + x.mH) / 2


def taylor_terms(scalar, x, e):
    """f(X + tE) and its first two derivatives at t = 0, by differences in 60 digits."""
    with mpmath.workdps(60):
        x, e, h = mpmath.matrix(x.tolist()), mpmath.matrix(e.tolist()), mpmath.mpf(10) ** -18
        pairs = [mpmath.eigsy(x + t * e) for t in (-h, 0, h)]
        low, middle, high = (q * mpmath.diag([scalar(t) for t in values]) * q.T for values, q in pairs)
        terms = middle, (high - low) / (2 * h), (high + low - 2 * middle) / h**2
        return [torch.tensor(np.array(term.tolist(), dtype=float)) for term in terms]


def relative_error(found, expected):
    return (found - expected).norm() / expected.norm()


@every_function
@pytest.mark.parametrize(
    ("dtype", "tolerances"), [(torch.float32, (2e-6, 3e-6, 1e-4)), (torch.float64, (4e-15, 1e-13, 1e-10))]
)
def test_values_and_two_derivatives_down_to_a_gap_of_zero(function, scalar, dtype, tolerances):
    for gap in (0.3, 3e-2, 1e-3, 1e-5, 1e-8, 1e-12, 0):
        x = with_eigenvalues(1, 1 + gap, 1 + 3 * gap, 2.5).to(dtype).requires_grad_()
        e = linalg.sym(torch.randn_like(x))
        value = function(x)
        (first,) = torch.autograd.grad(value, x, e, create_graph=True)
        (second,) = torch.autograd.grad(first, x, e)
        expected = taylor_terms(scalar, x, e)
        for found, wanted, tolerance in zip((value, first, second), expected, tolerances, strict=True):
            assert relative_error(found, wanted) < tolerance, gap


@every_function
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_gradcheck_at_repeated_eigenvalues(function, scalar, dtype):
    x = torch.stack([torch.eye(3, dtype=dtype), with_eigenvalues(2, 2, 0.5, dtype=dtype)]).requires_grad_()
    assert gradcheck(function, x, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(function, x, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("transform", [torch.func.jacfwd, torch.func.jacrev])
def test_third_derivatives_by_either_mode(transform):
    x, e, t = with_eigenvalues(2, 2, 0.5), linalg.sym(torch.randn(3, 3).double()), torch.zeros(()).double()
    found, expected = (
        transform(transform(transform(lambda t, cube=cube: cube(x + t * e + t**2 * e @ e).sin().sum())))(t)
        for cube in (lambda a: linalg.sym_funcm(a, lambda s: s**3), lambda a: a @ a @ a)
    )
    assert_close(found, expected, 1e-9)


def test_vmap_agrees_with_a_batch_also_under_derivatives():
    x = torch.stack([with_eigenvalues(2, 2, 0.5), with_eigenvalues(1, 3, 4)])
    e, mapped = torch.randn_like(x), torch.func.vmap(linalg.sym_logm, 2)
    for transform in (lambda f: torch.func.jvp(f, (x,), (e,)), lambda f: torch.func.vjp(f, x)[1](e)):
        assert_close(transform(lambda a: mapped(a.movedim(0, 2))), transform(linalg.sym_logm))


@pytest.mark.parametrize(
    ("func", "values", "slope"),
    [
        (lambda t: t.clamp_min(1e-9), (0.99e-9, 2e-9), 1 / 1.01),
        (torch.sign, (-1e-3, 1e-3), 1e3),
        (lambda t: torch.log(1 + t), (1e-9, 2e-9), 1),
        (torch.log, (1e-20, 1.00001e-20), 0.999995e20),
    ],
    ids=["kink", "jump", "cancelling", "tiny"],
)
def test_no_fixed_gap_counts_as_small(func, values, slope):
    x = torch.diag(torch.tensor(values)).requires_grad_()
    (gradient,) = torch.autograd.grad(2 * linalg.sym_funcm(x, func)[0, 1], x)
    assert gradient[0, 1].item() == pytest.approx(slope, rel=1e-5)


def test_tensors_that_func_holds_are_differentiated():
    x = torch.stack([with_eigenvalues(2, 2, 0.5), with_eigenvalues(1, 3, 4)]).requires_grad_()
    powers = torch.tensor([[0.3], [-1.2]], dtype=torch.float64, requires_grad=True)

    def power(x, powers):
        return linalg.sym_funcm(x, lambda values: values**powers)

    assert gradcheck(power, (x, powers), fast_mode=True)
    assert gradgradcheck(power, (x, powers), fast_mode=True)


def test_both_roots_and_a_singular_one():
    x, tall = with_eigenvalues(0.1, 1, 7), torch.randn(20, 6, 2)
    inverse, root = linalg.sym_inv_sqrtm2(x)
    assert_close(root, torch.tensor(scipy.linalg.sqrtm(x.numpy())))
    assert_close(inverse @ root, torch.eye(3).double())
    root = linalg.sym_sqrtm(tall @ tall.mT)
    assert_close(root @ root, tall @ tall.mT, 2e-5)


@every_function
def test_batches_may_be_empty_narrow_or_partly_broken(function, scalar):
    x = with_eigenvalues(1, 2, 3)
    assert function(x.expand(0, 3, 3)).shape == (0, 3, 3)
    assert_close(function(x.half()), function(x).half(), 5e-3)
    good, broken = function(torch.stack([x, x * torch.nan]))
    assert_close(good, function(x))
    assert broken.isnan().all()


def test_forward_and_backward_trace_as_one_graph():
    def total(x):
        return sum(function(x).sin().sum() for function, _ in FUNCTIONS.values())

    x = with_eigenvalues(2, 2, 0.5).requires_grad_()
    compiled = torch.compile(total, fullgraph=True, backend="aot_eager")
    assert_close(torch.autograd.grad(compiled(x), x), torch.autograd.grad(total(x), x))


@pytest.mark.parametrize("norm", [0, 1e-4, 0.049, 0.24, 0.29, 1, 8])
def test_expm(norm):
    x = torch.randn(3, 3, dtype=torch.float64) + 2 * torch.eye(3)
    x *= norm / torch.linalg.matrix_norm(x, 1)
    with mpmath.workdps(30):
        expected = np.array(mpmath.expm(mpmath.matrix(x.tolist())).tolist(), dtype=float)
    assert relative_error(linalg.expm(x), torch.tensor(expected)) < 1e-14


def test_traces_diagonals_and_blocks():
    a, b = torch.randn(2, 5, 3, 3, dtype=torch.float64)
    assert np.array_equal(linalg.extract_diag(a), np.diagonal(a.numpy(), axis1=1, axis2=2))
    assert np.allclose(linalg.trace(a).numpy(), np.trace(a.numpy(), axis1=1, axis2=2))
    assert linalg.trace(a, keepdim=True).shape == (5, 1)
    blocks = [[a, b], [b, -a]]
    assert np.array_equal(linalg.block_matrix(blocks), np.block([[m.numpy() for m in row] for row in blocks]))
    assert linalg.block_matrix(blocks, 0, 1).shape == (10, 6, 3)


def test_bad_input():
    with pytest.raises(ValueError, match="square"):
        linalg.sym_logm(torch.ones(2, 3))
    with pytest.raises(TypeError, match="floating"):
        linalg.sym_expm(torch.ones(2, 2, dtype=torch.long))
    with pytest.raises(ValueError, match="each eigenvalue"):
        linalg.sym_funcm(torch.eye(2), torch.sum)
    with pytest.raises(RuntimeError, match="mixes eigenvalues"):
        linalg.sym_funcm(torch.eye(2, requires_grad=True), lambda values: values.softmax(-1))


@pytest.mark.parametrize("factor", [linalg.polar_factor, linalg.cholesky_qr])
def test_what_has_no_orthonormal_columns_is_refused(factor):
    with pytest.raises(ValueError, match="n ≥ p"):
        factor(torch.randn(2, 5))
    with pytest.raises(TypeError, match="int64"):
        factor(torch.tensor([[3, 0], [4, 5]]))
