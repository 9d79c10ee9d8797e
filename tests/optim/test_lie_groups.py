"""Each group reaches its fixed point where it can represent it."""

import numpy as np
import pytest
import scipy.linalg
import torch
from torch import nn

import riemtorch as rt
from riemtorch.optim import psgd
from riemtorch.optim.engine import Layout, Randomness
from riemtorch.optim.psgd import bounded, kron
from riemtorch.optim.psgd.group import Step
from riemtorch.optim.psgd.symmetry import spectral_norm_from_below
from tests.support.catalogue import assert_close, each, step_with

DOUBLE = torch.float64
SHAPE = (3, 1, 5)
SIZE = 15


def positive(n, spread=0.5):
    basis = rt.Stiefel().random(n, n, dtype=DOUBLE).detach()
    return basis * torch.logspace(0, spread, n, dtype=DOUBLE) @ basis.T


def diagonal(n=SIZE):
    return torch.logspace(-0.4, 0.4, n, dtype=DOUBLE)[torch.randperm(n)].diag()


def x_shaped():
    q = diagonal().sqrt() + 0.15 * torch.randn(SIZE, dtype=DOUBLE).diag().flip(1)
    return q.T @ q


def low_rank():
    u, v = 0.2 * torch.randn(2, SIZE, 1, dtype=DOUBLE)
    q = (torch.eye(SIZE) + u @ v.T) @ diagonal().sqrt()
    return torch.linalg.inv(q.T @ q)


CASES = {
    "diag": ("diag", {}, diagonal),
    "diag-triangular": ("diag", {"update": "triangular"}, diagonal),
    "dense": ("dense", {}, lambda: positive(SIZE)),
    "dense-triangular": ("dense", {"update": "triangular"}, lambda: positive(SIZE)),
    "kron": ("kron", {}, lambda: torch.kron(positive(3), positive(5))),
    "kron-bounded": ("kron", {"update": "bounded"}, lambda: torch.kron(positive(3), positive(5))),
    "kron-mixed-bounded": (
        "kron",
        {"max_dense_size": 4, "update": "bounded"},
        lambda: torch.kron(positive(3), diagonal(5)),
    ),
    "kron-triangular": ("kron", {"update": "triangular"}, lambda: torch.kron(positive(3), positive(5))),
    "kron-mixed": ("kron", {"max_dense_size": 4}, lambda: torch.kron(positive(3), diagonal(5))),
    "kron-mixed-triangular": (
        "kron",
        {"max_dense_bytes": 100, "update": "triangular"},
        lambda: torch.kron(positive(3), diagonal(5)),
    ),
    "lra": ("lra", {"rank": 1}, low_rank),
    "xmat": ("xmat", {}, x_shaped),
}
every_group = pytest.mark.parametrize(("name", "settings", "make_matrix"), CASES.values(), ids=CASES)


def distance_from_inverse(preconditioner, matrix):
    """How far the eigenvalues of P·matrix are from 1."""
    return np.abs(scipy.linalg.eigvals((preconditioner.matrix() @ matrix).numpy()) - 1).max()


def annealed(count):
    return [0.3 / (1 + step / 150) for step in range(count)]


@every_group
def test_newton_fit_reaches_the_inverse_hessian(name, settings, make_matrix):
    hessian = 1e3 * make_matrix()
    preconditioner = psgd.Preconditioner(SHAPE, name, dtype=DOUBLE, damping=0, **settings)
    for probes in torch.randn(25, 100, SIZE, dtype=DOUBLE):
        for v in probes:
            preconditioner.fit(v.view(SHAPE), (hessian @ v).view(SHAPE), lr=0.5)
        if distance_from_inverse(preconditioner, hessian) < 1e-9:
            break
    assert distance_from_inverse(preconditioner, hessian) < 1e-6


@each("name, settings, make_matrix", CASES, slow=[name for name in CASES if "triangular" in name])
def test_whitening_reaches_the_inverse_root_of_the_covariance(name, settings, make_matrix):
    root = 1e-3 * make_matrix()
    assert torch.linalg.cond(root) > 3  # so no multiple of the identity is within 0.5
    preconditioner = psgd.Preconditioner(SHAPE, name, dtype=DOUBLE, **settings)
    for lr in annealed(3000):
        preconditioner.whiten((root @ torch.randn(SIZE, dtype=DOUBLE)).view(SHAPE), lr)
    assert distance_from_inverse(preconditioner, root) < 0.15  # sampling error


@pytest.mark.parametrize("update", ["inverse_free", "triangular"])
def test_an_indefinite_hessian_gives_the_inverse_of_its_absolute_value(update):
    basis, values = rt.Stiefel().random(4, 4, dtype=DOUBLE).detach(), torch.tensor([-30, -1, 2, 10.0])
    hessian = basis * values @ basis.T
    preconditioner = psgd.Preconditioner(4, "dense", dtype=DOUBLE, update=update)
    for lr in annealed(5000):
        v = torch.randn(4, dtype=DOUBLE)
        preconditioner.fit(v, hessian @ v, lr)
    assert distance_from_inverse(preconditioner, basis * values.abs() @ basis.T) < 0.15


def test_kronecker_factors_of_a_fourth_order_tensor():
    shape = (2, 3, 2, 3)
    hessian = torch.kron(torch.kron(positive(2), positive(3)), torch.kron(positive(2), positive(3)))
    preconditioner = psgd.Preconditioner(shape, dtype=DOUBLE, damping=0)
    for v in torch.randn(600, 36, dtype=DOUBLE):
        preconditioner.fit(v.view(shape), (hessian @ v).view(shape), lr=0.3)
    assert distance_from_inverse(preconditioner, hessian) < 1e-6


@every_group
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_float32_takes_any_scale(name, settings, make_matrix, scale):
    preconditioner = psgd.Preconditioner(SHAPE, name, damping=0, **settings)
    for v in torch.randn(300, *SHAPE):
        preconditioner.fit(v, scale * v, lr=0.5)
    assert_close(preconditioner.matrix() * scale, torch.eye(SIZE), 0.1)


def test_damping_bounds_the_gain_where_there_is_no_signal():
    preconditioner = psgd.Preconditioner(2, "diag", damping=1e-3)
    for g in torch.randn(2000):
        preconditioner.whiten(torch.tensor([g, 0]))
    assert 500 < preconditioner.matrix()[1, 1] < 2000


@pytest.mark.parametrize("size", [5, 200])
def test_the_spectral_bound_is_close_and_from_below(size):
    a = torch.randn(6, size, size)
    for matrix in (a @ a.mT, 1e30 * (a - a.mT), 0 * a):
        exact = torch.linalg.matrix_norm(matrix.double(), 2)
        estimate = spectral_norm_from_below(matrix, Randomness(0))
        assert ((0.8 * exact <= estimate) & (estimate <= 1.0001 * exact)).all()


def test_balancing_keeps_the_product(monkeypatch):
    group = psgd.Kronecker(Layout((3, 4)), psgd.Settings(max_dense_size=3))
    state = group.initialize(torch.ones(1), Randomness())
    state |= {"q0": 1e6 * state["q0"], "q1": 1e-6 * state["q1"]}
    monkeypatch.setattr(Randomness, "coin", lambda *_: True)
    g = torch.randn(1, 3, 4)
    state = group.fit(state, g, g, psgd.Step(0.0, 0.9, Randomness()))
    assert_close(state["q1"], torch.ones(1, 4), 1e-5)
    assert_close(group.apply(state, g), g, 1e-5)


def test_a_group_of_ones_own():
    @psgd.register_group("multiple")
    class Multiple(psgd.LieGroup):
        def initialize(self, like, randomness):
            return {"q": torch.ones_like(like), "bound": torch.zeros_like(like)}

        def apply(self, state, g):
            return state["q"][:, None] ** 2 * g

        def fit(self, state, v, h, step):
            a, b = self.apply(state, h).square().sum(1), v.square().sum(1)
            size, bound = step.size(state["bound"], a + b)
            return {"q": state["q"] * (1 - size * (a - b)), "bound": bound}

    x = nn.Parameter(torch.ones(4, dtype=DOUBLE))
    optimizer = rt.optim.PSGD([x], 1.0, "multiple", "newton", momentum=0, initial_scale=0.01)
    for _ in range(30):
        optimizer.step(lambda: 7 * x.square().sum())
    assert x.abs().max() < 1e-12
    with pytest.raises(ValueError, match="sparse"):
        step_with(rt.optim.PSGD([x], preconditioner="multiple"), [x], [torch.ones_like(x).to_sparse()])
    with pytest.raises(ValueError, match="belongs to Kronecker"):
        psgd.register_group("kron")(Multiple)


def test_a_preconditioner_checks_its_input():
    with pytest.raises(ValueError, match=r"h must be.*\(3,\)"):
        psgd.Preconditioner(3).fit(torch.ones(3), torch.ones(4))
    with pytest.raises(ValueError, match="preconditioner must be"):
        psgd.Preconditioner(3, "cholesky")


@pytest.mark.parametrize("moved", ["u", "v"])
def test_a_low_rank_fit_matches_its_equations_in_full_matrices(moved, monkeypatch):
    monkeypatch.setattr(Randomness, "coin", lambda *_: moved == "u")
    group = psgd.LowRank(Layout((6,), DOUBLE), psgd.Settings(rank=3))
    # With U'U = V'V there is nothing to balance.
    u, v = 0.5 * rt.Stiefel().random(2, 6, 3, dtype=DOUBLE).detach()
    d, probe, h = 1 + torch.rand(3, 6, dtype=DOUBLE)
    state = group.initialize(torch.ones(1, dtype=DOUBLE), Randomness())
    state |= {"u": u[None], "v": v[None], "d": d[None, :, None]}
    fitted = group.fit(state, probe[None], h[None], psgd.Step(0.3, 0.9, Randomness()))

    wide = torch.eye(6) + u @ v.T
    q = wide * d
    a, b = q @ h, q.T.inverse() @ probe
    y, z = h * (q.T @ a), probe * (q.inverse() @ b)
    assert_close(group.apply(state, h[None])[0], q.T @ a)
    assert_close(fitted["d"].flatten(), d - 0.3 * (y - z) * d / (y.abs().max() + z.abs().max()))
    other, difference = v if moved == "u" else u, a.outer(a) - b.outer(b)
    size = 0.3 / sum(w.norm() * (other @ other.T @ w).norm() for w in (a, b))
    change = difference @ v @ (torch.eye(3) + v.T @ u) if moved == "u" else wide.T @ difference @ u
    assert_close(fitted[moved], state[moved] - size * change)


@pytest.mark.parametrize("with_probe", [False, True])
def test_a_long_factor_is_fitted_from_few_samples_by_the_same_update(with_probe):
    q, (a, b) = (
        torch.eye(300, dtype=DOUBLE) + torch.randn(1, 300, 300, dtype=DOUBLE) / 99,
        torch.randn(2, 1, 9, 300, dtype=DOUBLE),
    )
    of_a, of_b = a.mT @ a, b.mT @ b if with_probe else 9 * torch.eye(300, dtype=DOUBLE)
    step = Step(0.5, 0.9, Randomness(0))
    fitted, bound = kron._fit_from_few_samples(
        q, torch.zeros(1, dtype=DOUBLE), a, b if with_probe else None, step
    )
    assert 0.9 < bound / torch.linalg.matrix_norm(of_a + of_b, 2) <= 1 + 1e-12
    torch.testing.assert_close(fitted, q - 0.5 / bound * (of_a - of_b) @ q)


@pytest.mark.parametrize("shape", [(6,), (7, 3), (3, 7), (4, 4), (2, 9, 3)])
@pytest.mark.parametrize("scale", [0.5, 2.5, 100])
@pytest.mark.parametrize("with_probe", [False, True])
def test_a_bounded_fit_matches_its_equations_in_full_matrices(shape, scale, with_probe, monkeypatch):
    monkeypatch.setattr(bounded, "rotate_toward_symmetry", lambda q: q)
    factors, (a, b) = [positive(n) for n in shape], torch.randn(2, *shape, dtype=DOUBLE)
    a, step, bounds = scale * a, Step(0.4, 0.9, Randomness()), [torch.zeros(1, dtype=DOUBLE)] * len(shape)
    fitted = bounded.fit_factors(
        [q[None] for q in factors], bounds, a[None], b[None] if with_probe else None, step
    )
    probe = b.square().mean().clamp_min(1) if with_probe else 1
    shrink = float((probe * (3 * a.numel() + 16) / a.square().sum()).sqrt().clamp(0.5, 1))
    for axis, (q, (found, _)) in enumerate(zip(factors, fitted, strict=True)):
        rows_a, rows_b = (array.movedim(axis, 0).reshape(len(q), -1) for array in (shrink * a, b))
        grams = [rows_a @ rows_a.T, rows_b @ rows_b.T if with_probe else rows_b.shape[1] * torch.eye(len(q))]
        norms = [torch.linalg.eigvalsh(gram).pow(8).sum() ** (1 / 8) for gram in grams]
        size = 0.4 / (norms[0] + (norms[1] if with_probe else rows_b.shape[1]))
        assert_close(found[0], shrink ** (0.5 / len(shape)) * (q - size * (grams[0] - grams[1]) @ q))


@pytest.mark.parametrize("update", ["inverse_free", "bounded"])
def test_a_long_factor_whitens_though_it_is_seldom_rotated(update):
    """With no rotation at all, the least variance falls to 0 and the largest passes 100."""
    basis = torch.linalg.qr(torch.randn(260, 260)).Q
    mixing, preconditioner = (
        basis * torch.logspace(0, -2, 260) @ basis.T,
        psgd.Preconditioner((260, 64), update=update),
    )
    for step in range(500):
        preconditioner.whiten(mixing @ torch.randn(260, 64), lr=0.5 if step < 400 else 0.05)
    whitened = torch.cat([preconditioner.apply(mixing @ torch.randn(260, 64)) for _ in range(100)], 1)
    variances = torch.linalg.eigvalsh(whitened @ whitened.T / whitened.shape[1])
    assert 0.3 < variances[0] < variances[-1] < 2
