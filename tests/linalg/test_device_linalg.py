"""The forms of linear algebra that only a GPU takes, against torch's own on the CPU."""

import math
from pathlib import Path

import pytest
import torch

import riemtorch as rt
from riemtorch.linalg import lengths, polar_factor, triangular
from riemtorch.linalg.inverses import definite_inverse, inverse
from tests.support.catalogue import BUILT_IN, Operations, assert_close, each
from tests.support.simulation import APPLE, accelerator

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)


def conditioned(batch, rows, columns, condition, dtype, definite=False):
    """In double precision, but with entries that `dtype` holds."""
    wide = torch.promote_types(dtype, torch.float64)
    left, right = (torch.linalg.qr(torch.randn(batch, n, columns, dtype=wide)).Q for n in (rows, columns))
    values = torch.logspace(0, -math.log10(condition), columns, dtype=torch.float64)
    return (left * values @ (left if definite else right).mH).to(dtype).to(wide)


def error(found, expected):
    return (torch.linalg.matrix_norm(found - expected) / torch.linalg.matrix_norm(expected)).max()


@every_dtype
@pytest.mark.parametrize("power", [0, 0.3, 0.6, 0.8])
@each("invert, definite", {"general": (inverse, False), "definite": (definite_inverse, True)})
def test_inverses_without_lu_are_as_accurate_as_with_it(invert, definite, power, dtype):
    eps = torch.finfo(dtype).eps
    a = conditioned(20, 12, 12, eps**-power, dtype, definite)
    with Operations() as operations:
        found = invert(a.to(dtype))
    assert "linalg_inv_ex" not in operations.names
    assert error(found, torch.linalg.inv(a)) < (4 + 2 * eps**-power) * eps


@pytest.mark.parametrize("length", [1e-3, 1, 30, 1e3])
@pytest.mark.parametrize("rank", [1, 4])
@pytest.mark.parametrize("rows", [4, 9])
def test_cayley_steps_of_any_length_are_as_accurate_without_lu(length, rank, rows):
    manifold = rt.Stiefel(retraction="cayley")
    x = manifold.random(200, rows, 4).detach()
    u = manifold.proju(x, torch.randn(200, rows, rank) @ torch.randn(200, rank, 4))
    u = u * length / torch.linalg.matrix_norm(u, keepdim=True)
    expected = manifold.retr(x.double(), u.double())
    with Operations():
        found = manifold.retr(x, u)
    assert error(found, expected) < 3 * error(manifold.retr(x, u), expected)


@each("name", {name: name for name in BUILT_IN if any(part in name for part in ("rank", "siegel", "grass"))})
def test_geometry_and_its_gradient_are_the_same_without_lu(name):
    space = BUILT_IN[name]
    x = space.random(3).requires_grad_()
    u = space.tangent(x, 1.5).requires_grad_()

    def results():
        y, v = space.manifold.retr_transp(x, u, u)
        values = torch.stack([y, v, space.manifold.transp(x, y, u)])
        return values, *torch.autograd.grad(values.real.sin().sum(), (x, u))

    with Operations():
        found = results()
    assert_close(found, results())


@pytest.mark.parametrize("left", [True, False])
def test_no_triangular_solve_has_too_many_right_hand_sides(left, monkeypatch):
    factor = (torch.rand(2, 2, 2, dtype=torch.float64) + torch.eye(2)).tril().requires_grad_()
    b = torch.randn(2, 2, 524_281, dtype=torch.float64)
    b, solve, sizes = b if left else b.mT, torch.linalg.solve_triangular, []

    def watched(factor, b, **options):
        sizes.append(max(b.shape))
        return solve(factor, b, **options)

    monkeypatch.setattr(torch.linalg, "solve_triangular", watched)
    found, expected = (f(factor, b, upper=False, left=left) for f in (triangular.solve_triangular, solve))
    assert sizes == [524_280, 2]
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(x.square().sum(), factor) for x in (found, expected)))


def test_every_triangular_solve_goes_through_that_one():
    sources = Path(rt.__file__).parent.rglob("*.py")
    direct = [path.name for path in sources if b"torch.linalg.solve_triangular(" in path.read_bytes()]
    assert direct == ["triangular.py"]


@pytest.mark.parametrize("shapes", [((9,), (5,)), ((1,), (30,)), ((25, 1), (1, 2)), ((3, 1, 4), (2, 3))])
def test_no_call_of_cdist_has_too_many_pairs(shapes, monkeypatch):
    x, y = (torch.randn(*shape, 3, dtype=torch.float64) for shape in shapes)
    expected, cdist, sizes = (x[..., None, :] - y[..., None, :, :]).norm(dim=-1), torch.cdist, []

    def watched(*args, **options):
        sizes.append((result := cdist(*args, **options)).numel())
        return result

    assert lengths._MOST_PAIRS < 2**31
    monkeypatch.setattr(lengths, "_MOST_PAIRS", 7)
    monkeypatch.setattr(torch, "cdist", watched)
    assert_close(lengths.pairwise_lengths(x, y), expected)
    assert max(sizes) <= 7


def on_accelerator(function, *tensors):
    """The result, and how many matrices took an SVD."""
    with accelerator(has_float64=True) as calls:
        result = function(*(tensor.to(APPLE) for tensor in tensors)).cpu()
    return result, sum(shape[:-2].numel() for name, shape in calls if name == "linalg_svd")


@every_dtype
@pytest.mark.parametrize("shape", [(40, 5), (33, 33)], ids=str)
@pytest.mark.parametrize("power", [0, 0.3, 0.6])
@pytest.mark.parametrize("scale", [2.0**-80, 2.0**80])
def test_the_batched_polar_factor_is_that_of_the_svd(shape, power, scale, dtype):
    eps = torch.finfo(dtype).eps
    a = conditioned(4, *shape, eps**-power, dtype)
    found, decomposed = on_accelerator(polar_factor, scale * a.to(dtype))
    left, _, right = torch.linalg.svd(a, full_matrices=False)
    assert not decomposed
    assert error(found, left @ right) < (30 + eps**-power) * eps
    assert error(found.mH @ found, torch.eye(shape[1], dtype=dtype)) < 4 * eps


@every_dtype
def test_only_singular_matrices_take_an_svd(dtype):
    a = torch.randn(5, 40, 4, dtype=dtype)
    a[1], a[2, :, 0], a[4, :, 1] = 0, 0, a[4, :, 2]
    found, decomposed = on_accelerator(polar_factor, a)
    assert decomposed == 3
    assert_close(found, polar_factor(a), 20 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("tied", [False, True])
def test_the_batched_nearest_rotation(tied):
    a = conditioned(8, 33, 33, 1 if tied else 50, torch.float64)
    a[::2, 0] *= -1
    found, decomposed = on_accelerator(rt.SpecialOrthogonal().projx, a)
    expected = rt.SpecialOrthogonal().projx(a)
    assert not decomposed and (a.det() < 0).any() and (a.det() > 0).any()
    rt.SpecialOrthogonal().assert_check_point_on_manifold(found)
    assert_close(*(torch.linalg.matrix_norm(q - a) for q in (found, expected)))
    assert tied or error(found, expected) < 1e-11


@each(
    "shape, dtype, special",
    {
        "tall": ((40, 3), torch.float64, False),
        "complex": ((40, 3), torch.complex128, False),
        "rotation": ((33, 33), torch.float64, True),
    },
)
@pytest.mark.parametrize("condition", [1, 1e3])
def test_the_batched_polar_factor_has_the_same_two_derivatives(shape, dtype, special, condition):
    a = conditioned(6, *shape, condition, dtype)
    if not special:
        a[0, :, 0] = 0
    elif condition > 1:  # an exact reflection has no one nearest rotation
        a[::2, 0] *= -1

    def derivatives(a, weights):
        a = a.detach().requires_grad_()
        value = (polar_factor(a, special=special) * weights).real.sum()
        (first,) = torch.autograd.grad(value, a, create_graph=True)
        return torch.stack([first, *torch.autograd.grad((first * weights).real.sum(), a)]).detach()

    weights = torch.randn_like(a)
    assert error(on_accelerator(derivatives, a, weights)[0], derivatives(a, weights)) < 1e-9


@each(
    "manifold, point",
    {
        "stiefel": (rt.Stiefel(), (64, 16)),
        "grassmann": (rt.Grassmann(), (64, 16)),
        "special-orthogonal": (rt.SpecialOrthogonal(), (34, 34)),
    },
)
def test_random_points_and_their_averages_take_no_svd(manifold, point):
    with accelerator() as calls:
        x = manifold.random(6, *point, device=APPLE).detach()
        y = manifold.retr(x, manifold.proju(x, torch.randn_like(x) / 100))
        found, x, y = manifold.interpolate(x, y, 0.1).cpu(), x.cpu(), y.cpu()
    assert not [shape for name, shape in calls if name == "linalg_svd" and max(shape[-2:]) > 32]
    assert_close(found, manifold.interpolate(x, y, 0.1), 1e-5)
