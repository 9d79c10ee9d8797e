"""Lorentz distances by Triton against torch's formula in float64, on each device."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import riemtorch as rt
from tests.support.catalogue import Operations, Space, assert_close

MANIFOLD = rt.Lorentz(2.0)
SPACE = Space(MANIFOLD, (5,))


def formula(x, y):
    return MANIFOLD._distance(x, y)[..., 0]


def all_pairs(x, y):
    return formula(x[..., None, :], y[..., None, :, :])


def with_gradients(function, x, y):
    x, y = x.clone().requires_grad_(), y.clone().requires_grad_()
    distances = function(x, y)
    weights = torch.arange(distances.numel()).view(distances.shape) % 4 + 1
    return distances, *torch.autograd.grad(distances, (x, y), weights.to(distances))


def assert_accurate(function, reference, x, y):
    found, exact = with_gradients(function, x, y), with_gradients(reference, x.double(), y.double())
    assert type(found[0].grad_fn.next_functions[0][0]).__name__ == "_DistanceBackward"
    assert {value.dtype for value in found} == {x.dtype}
    tolerance = 5e-7 if x.dtype is torch.float32 else 1e-11
    torch.testing.assert_close(found[0].double(), exact[0], rtol=tolerance, atol=0)
    for gradient, expected in zip(found[1:], exact[1:], strict=True):
        assert ((gradient - expected).norm(dim=-1) <= 4 * tolerance * expected.norm(dim=-1)).all()


def points_at(radius, count, size=5):
    origin = MANIFOLD.origin(count, size, dtype=torch.float64).detach()
    return MANIFOLD.retr(origin, Space(MANIFOLD, (size,)).tangent(origin, radius))


@pytest.mark.parametrize(("radius", "apart"), [(0, 1), (1, 3), (1, 1e-4), (1, 0), (8, 1e-2), (8, 4)])
@pytest.mark.parametrize("size", [2, 11, 70, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_pairs(radius, apart, size, dtype):
    x = points_at(radius, 35 if size < 70 else 5, size)
    y = MANIFOLD.retr(x, Space(MANIFOLD, (size,)).tangent(x, apart))
    assert_accurate(MANIFOLD.dist, formula, x.to(dtype), y.to(dtype))


@pytest.mark.parametrize("other", [59.0, 1.0, -60.0])
def test_far_points_on_an_axis_against_their_known_distance(other):
    def at(radius):
        angle = radius / math.sqrt(2)
        return math.sqrt(2) * torch.tensor([[math.cosh(angle), math.sinh(angle), 0.0]])

    assert MANIFOLD.dist(at(60.0), at(other)).item() == pytest.approx(60 - other, rel=1e-6)
    assert MANIFOLD.cdist(at(60.0), at(other)).item() == pytest.approx(60 - other, rel=1e-6)


@pytest.mark.parametrize("shapes", [((1,), (1,)), ((2,), (300,)), ((2, 1, 3), (2, 2))], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_all_pairs_of_lists_that_broadcast(shapes, dtype):
    x, y = (MANIFOLD.random(*shape, 5, std=3, dtype=dtype).detach() for shape in shapes)
    if len(y) == 300 and x.is_cpu:  # the interpreter would take long over 300 rows' gradients
        assert_close(MANIFOLD.cdist(x, y), all_pairs(x, y), 8 * torch.finfo(dtype).eps ** 0.9)
    else:
        assert_accurate(MANIFOLD.cdist, all_pairs, x, y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_all_pairs_with_equal_and_close_points_far_out(dtype):
    x = points_at(8, 3)
    y = torch.cat([x[:2], MANIFOLD.retr(x, SPACE.tangent(x, 1e-2)), points_at(1, 1)])
    assert_accurate(MANIFOLD.cdist, all_pairs, x.to(dtype), y.to(dtype))


def test_all_pairs_take_one_product_and_never_wait(monkeypatch):
    x, y = SPACE.random(3), SPACE.random(4)
    MANIFOLD.cdist(x, y)
    monkeypatch.setattr("riemtorch.linalg.readable.is_intercepted", lambda _: False)
    with Operations() as operations:
        MANIFOLD.cdist(x, y)
    assert operations.names.count("bmm") == 1
    assert not {"_local_scalar_dense", "nonzero"} & set(operations.names)


def test_nan_stays_in_its_own_distances():
    x = SPACE.random(3)
    x[1, 2] = math.nan
    assert MANIFOLD.dist(x, x[0]).isnan().tolist() == [False, True, False]
    assert MANIFOLD.cdist(x, x[::2]).isnan().tolist() == [[False] * 2, [True] * 2, [False] * 2]


@pytest.mark.parametrize(("function", "reference"), [(MANIFOLD.dist, formula), (MANIFOLD.cdist, all_pairs)])
def test_second_derivatives_and_a_first_use_inside_a_checkpoint(function, reference, monkeypatch):
    monkeypatch.setattr("riemtorch.kernels.triton._VERDICTS", {})
    x, y = SPACE.random(3).requires_grad_(), SPACE.random(3)

    def curvature(distances):
        (slope,) = torch.autograd.grad(distances.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    checkpoint(function, x, y, use_reentrant=False).sum().backward()
    assert_close(x.grad, torch.autograd.grad(reference(x, y).sum(), x)[0])
    with torch.autograd.graph.save_on_cpu():
        assert_close(curvature(function(x, y)), curvature(reference(x, y)), 1e-9)
