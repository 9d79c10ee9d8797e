"""The short cuts for large Stiefel matrices, against Householder QR in double precision."""

import pytest
import torch

import riemtorch as rt
from riemtorch.linalg import cholesky_qr
from riemtorch.manifolds.views import fit_to_weight
from tests.support.catalogue import Operations, assert_close, step_with


def double(a):
    return a.detach().to(torch.promote_types(a.dtype, torch.float64))


def householder(a):
    q, r = torch.linalg.qr(double(a))
    return q * r.diagonal(dim1=-2, dim2=-1).sgn()[..., None, :]


def orthonormal(*shape, dtype=torch.float32):
    return householder(torch.randn(shape, dtype=dtype)).to(dtype).contiguous()


def defect(x):
    return (double(x).mH @ double(x) - torch.eye(x.shape[-1])).abs().max()


def tangent_part(x, u):
    return u - x @ (x.mH @ u + u.mH @ x) / 2


def assert_equal_to_rounding(found, exact, ulps=10):
    """Each column, relative to the longest."""
    error = (double(found) - exact).norm(dim=-2).max()
    assert error <= ulps * torch.finfo(found.dtype).eps * exact.norm(dim=-2).max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("shape", [(128, 128), (2, 1, 300, 261)], ids=str)
@pytest.mark.parametrize("length", [0, 1e-7, 1e-4, 1e-2, 0.05, 0.5, 2, 20])
def test_steps_of_every_length(length, shape, dtype):
    x = orthonormal(*shape, dtype=dtype)
    u, v = (tangent_part(x, torch.randn_like(x)) for _ in range(2))
    u *= length / torch.linalg.matrix_norm(u, keepdim=True)
    before = x.clone(), u.clone()
    y, carried = rt.Stiefel().retr_transp(x, u, v)
    exact = householder(double(x) + double(u))
    assert_equal_to_rounding(y, exact, 20)
    assert_equal_to_rounding(carried, tangent_part(exact, double(v)), 20)
    assert_close((x, u), before, 0)


@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize("size", [5e-6, 1e-4, 1e-2])
@pytest.mark.parametrize("others", [[7], [7, 150], range(100)], ids=["one", "two", "many"])
def test_one_column_that_leans_on_others_is_found(others, size, by_columns):
    a = orthonormal(3, 256, 200)
    a[1, :, 199] += size * a[1][:, list(others)].sum(-1) / len(others) ** 0.5
    a = a.mT.contiguous().mT if by_columns else a
    before = a.clone()
    assert_equal_to_rounding(cholesky_qr(a), householder(a))
    assert torch.equal(a, before)


def test_a_nan_stays_in_its_matrix_and_no_random_number_is_drawn():
    a, state = orthonormal(2, 140, 130), torch.get_rng_state()
    cholesky_qr(a)
    assert torch.equal(torch.get_rng_state(), state)
    a[0, 3, 3] = torch.nan
    q = cholesky_qr(a)
    assert q[0].isnan().any()
    assert_equal_to_rounding(q[1], householder(a[1]))


def test_derivatives_at_an_orthonormal_matrix_are_those_of_qr():
    x, weights = orthonormal(140, 130, dtype=torch.float64).requires_grad_(), torch.randn(140, 130).double()
    q, r = torch.linalg.qr(x)
    found, exact = (
        torch.autograd.grad((factor * weights).sum(), x)[0]
        for factor in (cholesky_qr(x), q * r.diagonal().sign())
    )
    assert_close(found, exact, 1e-12)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("canonical", [False, True])
@pytest.mark.parametrize("lr", [1e-3, 0.05, 1.0, 10.0])
def test_adam_follows_its_equations(lr, canonical, fused):
    param = rt.ManifoldParameter(orthonormal(300, 140), rt.Stiefel(canonical))
    optimizer = rt.optim.RiemannianAdam([param], lr=lr, fused=fused)
    x, mean, square = double(param), 0, 0
    for t in (1, 2, 3):
        step_with(optimizer, [param], [gradient := torch.randn_like(param)])
        g = double(gradient)
        g = g - x @ g.mT @ x if canonical else tangent_part(x, g)
        mean = 0.9 * mean + 0.1 * g
        square = 0.999 * square + 0.001 * (g.square().sum() - canonical * (x.mT @ g).square().sum() / 2)
        x = householder(x - lr * mean / (1 - 0.9**t) / ((square / (1 - 0.999**t)).sqrt() + 1e-8))
        mean = tangent_part(x, mean)
    assert_equal_to_rounding(param, x, 30)
    assert_equal_to_rounding(optimizer.state[param]["exp_avg"], mean, 30)
    assert optimizer.state[param]["exp_avg_sq"].item() == pytest.approx(square.item(), rel=1e-5)


@pytest.mark.parametrize("fused", [False, True])
def test_short_steps_in_one_direction_do_not_drift_off(fused):
    """A gradient of low rank puts all that a step adds to X'X in a few entries."""
    param = rt.ManifoldParameter(orthonormal(160, 128), rt.Stiefel())
    optimizer, gradient = rt.optim.RiemannianAdam([param], lr=5e-4, fused=fused), torch.zeros(160, 128)
    gradient[:, :2] = torch.randn(160, 1)
    for _ in range(300):
        step_with(optimizer, [param], [gradient])
        assert defect(param) < 3e-6


def test_a_canonical_gradient_that_is_all_rounding_error_has_no_negative_square():
    param = rt.ManifoldParameter(orthonormal(200, 3, 3), rt.Stiefel())
    optimizer = rt.optim.RiemannianAdam([param], fused=False)
    step_with(optimizer, [param], [1e3 * param.detach() @ (torch.ones(3, 3) + torch.eye(3))])
    assert (optimizer.state[param]["exp_avg_sq"] >= 0).all()
    assert defect(param) < 1e-6


@pytest.mark.parametrize("shape", [(9, 4), (4, 9)], ids=str)
def test_the_canonical_metric_takes_no_more_products(shape):
    def products(canonical):
        manifold = fit_to_weight(rt.Stiefel(canonical), torch.Size(shape))
        param = rt.ManifoldParameter(manifold.random(shape))
        optimizer = rt.optim.RiemannianAdam([param], fused=False)
        step_with(optimizer, [param], [torch.randn(shape)])
        with Operations() as operations:
            optimizer.step()
        return sum(name.endswith("mm") for name in operations.names)

    assert products(True) == products(False) > 0


def test_a_subclass_keeps_its_own_metric():
    class Heavier(rt.CanonicalStiefel):
        def component_inner(self, x, u, v=None):
            return 4 * super().component_inner(x, u, v)

    start, gradient, squares = orthonormal(6, 3), torch.randn(6, 3), []
    for manifold in (rt.CanonicalStiefel(), Heavier()):
        param = rt.ManifoldParameter(start.clone(), manifold)
        step_with(optimizer := rt.optim.RiemannianAdam([param], fused=False), [param], [gradient])
        squares.append(optimizer.state[param]["exp_avg_sq"])
    assert_close(4 * squares[0], squares[1], 1e-5)
