"""Pairs that more than one shortest geodesic joins."""

import math

import pytest
import scipy.linalg
import torch

import riemtorch as rt
from tests.support.catalogue import Space, assert_close, each, weight_space


def negated(*columns):
    return lambda manifold, x: x * torch.tensor([-1 if j in columns else 1 for j in range(x.shape[-1])])


def opposite(manifold, x):
    return -x


def antipode(manifold, x):
    return manifold.antipode(x)


def turned_away(count):
    """The first columns become orthogonal to the whole span."""

    def far(manifold, x):
        outside = torch.linalg.qr(x, mode="complete").Q[..., x.shape[-1] :]
        return torch.cat([outside[..., :count], x[..., count:]], -1)

    return far


PI = math.pi
# A space, the map to a point of the cut locus, and the distance to that.
CASES = {
    "sphere": (Space(rt.Sphere(), (4,)), opposite, PI),
    "sphere-rounded": (Space(rt.Sphere(), (4,)), lambda m, x: -x * (1 + torch.finfo(x.dtype).eps), PI),
    "sphere-complex": (Space(rt.Sphere(), (2,), complex=True), opposite, PI),
    "sphere-subspace": (Space(rt.Sphere(complement=torch.ones(4, 1).double()), (4,)), opposite, PI),
    "sphere-filters": (weight_space(rt.Sphere(), 6, 2, 3), opposite, PI),
    "circle": (Space(rt.ComplexCircle(), (), complex=True), opposite, PI),
    "oblique": (Space(rt.Oblique(), (3, 3)), negated(0, 2), PI * 2**0.5),
    "projection": (Space(rt.SphereProjection(4.0), (3,)), antipode, PI / 2),
    "learned": (Space(rt.Stereographic(1.0, learnable=True), (3,)), antipode, PI),
    "so2": (Space(rt.SpecialOrthogonal(), (2, 2)), opposite, PI * 2**0.5),
    "so3": (Space(rt.SpecialOrthogonal(), (3, 3)), negated(1, 2), PI * 2**0.5),
    "so4": (Space(rt.SpecialOrthogonal(), (4, 4)), opposite, 2 * PI),
    "unitary": (Space(rt.Unitary(), (3, 3), complex=True), negated(0), PI),
    "stiefel": (Space(rt.Stiefel(), (3, 3)), negated(0, 1), PI),
    "stiefel-complex": (Space(rt.EuclideanStiefel(), (2, 2), complex=True), opposite, PI * 2**0.5),
    "grassmann": (Space(rt.Grassmann(), (6, 3)), turned_away(1), PI / 2),
    "grassmann-twice": (Space(rt.Grassmann(), (6, 3)), turned_away(2), PI / 2**0.5),
    "grassmann-complex": (Space(rt.Grassmann(), (4, 2), complex=True), turned_away(2), PI / 2**0.5),
    "psd": (Space(rt.PSDFixedRank(6, 3), (6, 3)), turned_away(2), None),
    "psd-orthogonal": (Space(rt.PSDFixedRank(6, 3), (6, 3)), turned_away(3), None),
    "scaled": (Space(rt.Scaled(rt.Sphere(), 3.0), (3,)), opposite, 3 * PI),
    "product": (
        Space(rt.ProductManifold((rt.Sphere(), 3), (rt.SpecialOrthogonal(), (2, 2))), (7,)),
        opposite,
        PI * 3**0.5,
    ),
}
MEASURES = {
    "dist2": lambda manifold, x, y: manifold.dist2(x, y),
    "dist": lambda manifold, x, y: manifold.dist(x, y).square(),
    "cdist": lambda manifold, x, y: manifold.cdist(x, y).diagonal().square(),
}


def pairs(space, far, dtype):
    x = space.random(12, dtype=dtype)
    if not isinstance(space.manifold, rt.Stereographic):  # whose origin is opposite the pole
        x[0] = space.manifold.origin(space.point, dtype=x.dtype)
    if isinstance(space.manifold, rt.Stiefel):  # or `cdist` would meet both components
        x = x / torch.det(x)[:, None, None] if space.point == (3, 3) else x
    return x, far(space.manifold, x).detach()


@each("space,far,length", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_gradient_is_that_of_the_geodesic_that_logmap_takes(space, far, length, dtype):
    manifold, (x, y), tolerance = space.manifold, pairs(space, far, dtype), 1000 * torch.finfo(dtype).eps
    u = manifold.logmap(x, y).detach()
    if length:
        assert_close(manifold.norm(x, u), torch.full((12,), length, dtype=dtype), tolerance)
    for name, measure in MEASURES.items():
        given = x.clone().requires_grad_(), y.clone().requires_grad_()
        of_x, of_y = torch.autograd.grad(measure(manifold, *given).sum(), given)
        # On the circle a rounding picks the way round, and cdist's broadcast products round differently.
        if name != "cdist" or manifold.ndim:
            assert manifold.norm(x, manifold.egrad2rgrad(x, of_x) + 2 * u).max() < tolerance, name
        # The other end is pulled along the same geodesic, so that moving both shortens it twice as much.
        closer = [manifold.expmap(p, -manifold.egrad2rgrad(p, g) / 20) for p, g in ((x, of_x), (y, of_y))]
        assert_close({name: manifold.dist(*closer)}, {name: 0.8 * manifold.norm(x, u)}, tolerance)


@each("space,far,length", {name: CASES[name] for name in ("sphere", "projection", "so3", "psd")})
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_transforms_and_graphs_descend_too(space, far, length):
    manifold, (x, y) = space.manifold, pairs(space, far, torch.float64)
    u = manifold.logmap(x, y)
    slope = torch.func.jvp(lambda z: manifold.dist2(z, y), (x,), (u,))[1]
    assert_close(slope, -2 * manifold.dist2(x, y))
    torch.compiler.reset()
    compiled = torch.compile(manifold.dist2, fullgraph=True, backend="eager")
    (traced,) = torch.autograd.grad(compiled(z := x.clone().requires_grad_(), y).sum(), z)
    for gradient in (traced, torch.vmap(torch.func.grad(manifold.dist2))(x, y)):
        assert_close(manifold.egrad2rgrad(x, gradient), -2 * u)


@pytest.mark.parametrize("short_by", [1e-2, 1e-5])
def test_the_hessian_next_to_a_half_turn_is_that_of_a_sphere(short_by):
    """Under the canonical metric the rotations of 3-space have curvature 1/4."""
    manifold, angle, identity = rt.Stiefel(), PI - short_by, torch.eye(3, dtype=torch.float64)
    generators = torch.linalg.cross(identity[:, None], identity[None])
    y = torch.from_numpy(scipy.linalg.expm(angle * generators[0].numpy()))
    found = torch.autograd.functional.hessian(
        lambda t: manifold.dist2(manifold.expmap(identity, torch.tensordot(t, generators, 1)), y),
        identity.new_zeros(3),
    )
    across = angle / math.tan(angle / 2)
    assert_close(found, identity * identity.new_tensor([2, across, across]), 1e-8)


@pytest.mark.parametrize(("manifold", "weight"), [(rt.Stiefel(), 0.5), (rt.EuclideanStiefel(), 1)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_square_stiefel_against_scipy(manifold, weight, dtype):
    xs, ys = manifold.random(2, 20, 4, 4, dtype=dtype).detach()
    joined = [dtype.is_complex or bool(torch.det(x.T @ y) > 0) for x, y in zip(xs, ys, strict=True)]
    assert manifold.dist(xs, ys).isfinite().tolist() == joined
    assert manifold.logmap(xs, ys).isfinite().any((1, 2)).tolist() == joined
    assert manifold.check_point_on_manifold(manifold.interpolate(xs, ys, 0.3))
    for x, y in zip(xs[joined], ys[joined], strict=True):
        angles = torch.from_numpy(scipy.linalg.logm((x.mH @ y).numpy()))
        assert_close(manifold.logmap(x, y), x @ angles, 1e-10)
        assert_close(manifold.dist(x, y), weight**0.5 * angles.norm(), 1e-10)
