"""Spheres in subspaces and in complex space, and their products."""

import math

import mpmath
import numpy as np
import pytest
import scipy.linalg
import torch
from torch import nn

import riemtorch as rt
from tests.support.catalogue import Space, assert_close, each, step_with

EPS = torch.finfo(torch.float32).eps
COLUMNS = torch.tensor([[1.0, 2, 0], [0, 1, 1], [3, 0, -1], [1, 1, 1], [0, 2, 5]], dtype=torch.float64)
SETTINGS = {
    "exact-complex": Space(rt.SphereExact(), (1,), complex=True),
    "exact-subspace": Space(rt.SphereExact(COLUMNS), (5,)),
    "complex-subspace": Space(rt.Sphere(complement=COLUMNS + 1j * COLUMNS.flip(0)), (5,), complex=True),
    "real-subspace-complex-points": Space(rt.Sphere(COLUMNS.float()), (5,), complex=True),
    "oblique-exp-complex": Space(rt.Oblique(retraction="exp"), (2, 3), complex=True),
    "circle-exp": Space(rt.ComplexCircle(retraction="exp"), (), complex=True),
    "circle": Space(rt.ComplexCircle(), (), complex=True),
}
every_setting = each("space", SETTINGS)


@every_setting
def test_settings_obey_the_laws(space):
    manifold, x = space.manifold, space.random(3)
    rt.check_manifold(manifold, space.point, dtype=x.dtype)
    u = space.tangent(x, 1e3)
    y, carried = manifold.retr_transp(x, u, u)
    manifold.assert_check_point_on_manifold(y)
    if manifold.reversible:
        assert_close(manifold.retr(y, -carried), x, 1e-9)


@every_setting
def test_antipodes_and_zero(space):
    manifold, x = space.manifold, space.random(3)
    u = manifold.logmap(x, -x)
    manifold.assert_check_vector_on_tangent(x, u)
    assert_close(manifold.expmap(x, u), -x)
    manifold.assert_check_vector_on_tangent(-x, manifold.transp(x, -x, space.tangent(x)))
    for scale in (0, 1e-310, 1e300):
        manifold.assert_check_point_on_manifold(manifold.projx(scale * x))


@pytest.mark.parametrize("scale", [1.0, 1e-9])
def test_the_projector_is_that_of_the_span_of_dependent_columns(scale):
    columns = torch.cat([COLUMNS * torch.tensor([1, scale, 1]), COLUMNS[:, :1] / 3, 0 * COLUMNS], 1).float()
    basis = scipy.linalg.orth(COLUMNS.numpy())
    assert_close(rt.Sphere(columns).projector.double().numpy(), basis @ basis.T, 1e-6)
    assert_close(rt.Sphere(None, columns).projector.double().numpy(), np.eye(5) - basis @ basis.T, 1e-6)


def test_what_is_orthogonal_to_the_subspace_projects_into_it():
    for columns in (COLUMNS.float(), torch.eye(5)[:, :2]):
        points = rt.Sphere(complement=columns).projx(columns.T)
        assert_close(points.norm(dim=-1), torch.ones(len(points)), 2 * EPS)
        assert (points @ columns).abs().max() < 20 * EPS


def test_a_geoopt_state_dict_loads_strictly_and_widens():
    basis = torch.linalg.qr(COLUMNS.float()).Q
    model = nn.ModuleDict({"plain": rt.Sphere(), "cut": rt.Sphere(torch.randn(5, 3))})
    model.load_state_dict({"cut.projector": basis @ basis.T}, strict=True)
    assert list(model.state_dict()) == ["cut.projector"]
    x = model.double()["cut"].random_uniform(4, 5)
    assert x.dtype == torch.float64
    model["cut"].assert_check_point_on_manifold(x)
    assert_close(x @ (basis @ basis.T).double(), x, 1e-6)


@pytest.mark.parametrize("optimizer", [rt.optim.RiemannianAdam, rt.optim.RiemannianSGD])
def test_each_parameter_stays_in_its_own_subspace(optimizer):
    """The nearest unit vector in a subspace is the normalised projection."""
    target, bases = torch.randn(5), [torch.eye(5)[:, :3], torch.eye(5)[:, 2:]]
    params = [rt.ManifoldParameter(rt.Sphere(basis).random(2, 5)) for basis in bases]
    stepper = optimizer(params, lr=0.1)
    for _ in range(300):
        step_with(stepper, params, [-target.expand(2, 5)] * 2)
    for param, basis in zip(params, bases, strict=True):
        assert_close(param[0], nn.functional.normalize(basis @ basis.T @ target, dim=0), 1e-3)
    with pytest.raises(ValueError, match="fused=True"):
        optimizer(params, lr=0.1, fused=True).step()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rt.Sphere(COLUMNS, COLUMNS), TypeError, "only one"),
        (lambda: rt.Sphere("exp"), TypeError, "intersection must be a tensor"),
        (lambda: rt.Sphere(COLUMNS[:, [0, 0]]), ValueError, "dimension 1.*more"),
        (lambda: rt.Sphere(complement=torch.eye(3, dtype=torch.long)), ValueError, "dimension 0.*fewer"),
        (lambda: rt.Sphere(complement=COLUMNS[:, 0]), ValueError, "as a column"),
        (lambda: rt.Sphere(COLUMNS.expand(2, 5, 3)), ValueError, "one Sphere for each"),
        (lambda: rt.Sphere(nn.Parameter(COLUMNS)), ValueError, "detach"),
        (lambda: rt.Sphere(COLUMNS / 0), ValueError, "finite"),
        (lambda: rt.Sphere(COLUMNS).random(4), ValueError, "5 entries"),
        (lambda: rt.Sphere(1j * COLUMNS).random(5, dtype=torch.float64), TypeError, "complex"),
        (lambda: rt.ComplexCircle().random(3, dtype=torch.float32), TypeError, "complex"),
        (lambda: rt.Oblique(retraction="qr"), ValueError, "normalize"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@each(
    "space",
    {
        "complex-sphere": Space(rt.Sphere(), (4,), complex=True),
        "subspace": Space(rt.Sphere(torch.eye(5)[:, 1:]), (5,)),
        "oblique": Space(rt.Oblique(), (4, 3)),
        "circle": Space(rt.ComplexCircle(), (), complex=True),
    },
)
@pytest.mark.parametrize("apart", [1e-6, 1e-4, 1.0, math.pi - 1e-4])
def test_float32_distances_match_mpmath(space, apart):
    x, narrow = space.random(8), torch.complex64 if space.complex else torch.float32
    x, y = x.to(narrow), space.manifold.expmap(x, space.tangent(x, apart)).to(narrow)

    def unit_columns(point):
        columns = point.reshape(len(point) if point.ndim else 1, -1).T.tolist()
        return [mpmath.matrix(column) / mpmath.norm(column) for column in columns]

    with mpmath.workdps(50):
        for a, b, found in zip(x, y, space.manifold.dist(x, y), strict=True):
            pairs = zip(unit_columns(a), unit_columns(b), strict=True)
            expected = mpmath.norm([mpmath.acos((first.H * second)[0].real) for first, second in pairs])
            assert abs(found.item() / expected - 1) < 3 * EPS


def test_adam_moves_oblique_columns_as_it_moves_rows_on_the_sphere():
    columns = rt.ManifoldParameter(rt.Oblique().random(2, 4, 3, dtype=torch.float64))
    rows = rt.ManifoldParameter(columns.detach().mT.contiguous(), rt.Sphere())
    optimizer = rt.optim.RiemannianAdam([columns, rows], lr=0.1, fused=False)
    for _ in range(5):
        gradient = torch.randn_like(columns) * torch.tensor([1e-3, 1, 1e3])
        step_with(optimizer, [columns, rows], [gradient, gradient.mT])
    assert optimizer.state[columns]["exp_avg_sq"].shape == (2, 1, 3)
    assert_close(columns.mT, rows)


def test_the_circle_recovers_phases():
    truth = rt.ComplexCircle().random(6, dtype=torch.complex128).detach()
    phases = rt.ManifoldParameter(rt.ComplexCircle().origin(6, dtype=torch.complex128))
    optimizer = rt.optim.RiemannianSGD([phases], lr=0.4)
    for _ in range(60):
        optimizer.zero_grad()
        (phases - truth).abs().square().sum().backward()
        optimizer.step()
    assert_close(phases, truth)
