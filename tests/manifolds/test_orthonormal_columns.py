"""Stiefel, Grassmann and the rotation groups, against SciPy, mpmath and known optima."""

import math

import mpmath
import numpy as np
import pytest
import scipy.linalg
import torch
from scipy.spatial.transform import Rotation
from torch import nn

import riemtorch as rt
from riemtorch.linalg.angles import matrix_expm1
from riemtorch.linalg.orthogonal import polar_factor
from tests.support.catalogue import Operations, Space, assert_close, each

EPS = torch.finfo(torch.float32).eps
KINDS = {
    "canonical": (rt.CanonicalStiefel, (5, 3), False),
    "canonical-complex": (rt.CanonicalStiefel, (4, 2), True),
    "euclidean": (rt.EuclideanStiefel, (5, 2), False),
    "euclidean-complex": (rt.EuclideanStiefel, (4, 2), True),
    "grassmann": (rt.Grassmann, (5, 3), False),
    "grassmann-complex": (rt.Grassmann, (5, 2), True),
    "special-orthogonal": (rt.SpecialOrthogonal, (5, 5), False),
    "unitary": (rt.Unitary, (3, 3), True),
}
every_kind = pytest.mark.parametrize("kind", KINDS)
every_retraction = pytest.mark.parametrize("retraction", ["qr", "polar", "cayley", "exp"])
every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128], ids=str
)


def space_of(kind, retraction="qr"):
    make, point, is_complex = KINDS[kind]
    return Space(make(retraction=retraction), point, is_complex)


def widened(a):
    return a.to(torch.promote_types(a.dtype, torch.float64))


def group_for(dtype):
    return rt.Unitary() if dtype.is_complex else rt.SpecialOrthogonal()


@every_kind
@every_retraction
def test_every_retraction_obeys_the_laws(kind, retraction, monkeypatch):
    space = space_of(kind, retraction)
    if retraction != "exp":  # the retraction does not change it, and it takes most of the time
        monkeypatch.setattr(type(space.manifold), "logmap", rt.Manifold.logmap)
    rt.check_manifold(space.manifold, space.point, dtype=space.random().dtype)


@every_kind
def test_retractions_match_the_n_by_n_formulas(kind):
    space = space_of(kind)
    x = space.random()
    u, v = space.tangent(x, 3.0), space.tangent(x)
    q, r = scipy.linalg.qr((x + u).numpy(), mode="economic")
    half = u - x @ (x.mH @ u) / 2
    spin, identity = (half @ x.mH - x @ half.mH).numpy(), np.eye(len(x))
    cayley = np.linalg.solve(identity - spin / 2, identity + spin / 2)
    a = (x.mH @ u).numpy() * ("euclidean" in kind)
    expected = {
        "qr": q * np.sign(np.diag(r)),
        "polar": scipy.linalg.polar((x + u).numpy())[0],
        "cayley": cayley @ x.numpy(),
        "exp": scipy.linalg.expm(spin + x.numpy() @ a @ x.numpy().conj().T)
        @ x.numpy()
        @ scipy.linalg.expm(-a),
    }
    for retraction, point in expected.items():
        assert_close(space_of(kind, retraction).manifold.retr(x, u).numpy(), point, 1e-13)
    manifold = space_of(kind, "cayley").manifold
    y, carried = manifold.retr_transp(x, u, torch.stack([v, u]))
    assert_close(carried[0].numpy(), cayley @ v.numpy(), 1e-13)
    assert manifold.reversible
    assert_close(manifold.retr(y, -carried[1]), x)


@every_kind
@every_retraction
def test_long_steps_stay_on_the_manifold(kind, retraction):
    space = space_of(kind, retraction)
    manifold, x = space.manifold, space.random(40, dtype=torch.float32)
    low_rank = manifold.proju(x, torch.randn_like(x[..., :1]) * torch.randn_like(x[..., :1, :]))
    for length in (1e3, 1e6, 1e15, 1e30):
        for u in (length * low_rank, length * space.tangent(x)):
            manifold.assert_check_point_on_manifold(manifold.retr(x, u))


@every_retraction
def test_long_steps_in_half_precision_keep_the_determinant(retraction):
    space = space_of("special-orthogonal", retraction)
    x = space.random(200, dtype=torch.float32)
    y = space.manifold.retr(x.bfloat16(), space.tangent(x, 1e3).bfloat16())
    assert y.dtype == torch.bfloat16
    assert (torch.linalg.det(y.float()) > 0.9).all()


@pytest.mark.parametrize("make", [rt.EuclideanStiefel, rt.Grassmann])
def test_a_long_geodesic_of_rank_one_is_as_accurate_as_its_length_allows(make):
    manifold, x = make(), make().random(10, 30, 4, dtype=torch.float64)
    u = rt.Grassmann().proju(x, torch.randn_like(x[..., :1]) * torch.randn_like(x[..., :1, :]))
    u = 1e3 * u / torch.linalg.matrix_norm(u, keepdim=True)
    left, angles, right = torch.linalg.svd(u, full_matrices=False)
    expected = (x @ right.mT * angles.cos()[:, None] + left * angles.sin()[:, None]) @ right
    assert_close(manifold.expmap(x.float(), u.float()).double(), expected, 3e3 * EPS)


@pytest.mark.parametrize("kind", ["canonical-complex", "grassmann", "special-orthogonal"])
@pytest.mark.parametrize("retraction", ["polar", "cayley"])
def test_other_retractions_trace_and_have_second_derivatives(kind, retraction):
    space = space_of(kind, retraction)
    manifold, x = space.manifold, space.random()
    u, v = space.tangent(x), space.tangent(x)
    assert manifold.retr(x.to("meta"), u.to("meta")).is_meta
    torch.compiler.reset()
    traced = torch.compile(manifold.retr_transp, fullgraph=True, backend="eager")
    assert_close(traced(x, u, v), manifold.retr_transp(x, u, v))
    t = torch.tensor([0.0, 1.0], dtype=torch.float64, requires_grad=True)
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda t: manifold.retr_transp(x, t[:, None, None] * u, v), t, fast_mode=True)


@every_kind
def test_the_default_step_takes_no_slow_factorisation(kind):
    space = space_of(kind)
    x = space.random(2)
    u = space.tangent(x)
    with Operations() as seen:
        space.manifold.retr_transp(x, space.manifold.egrad2rgrad(x, u), u)
    assert "linalg_cholesky_ex" in seen.names
    assert not [name for name in seen.names if any(slow in name for slow in ("svd", "qr", "eig"))]


@every_retraction
def test_no_retraction_forms_an_n_by_n_matrix(retraction):
    manifold = rt.Grassmann(retraction=retraction)
    x = manifold.random(300_000, 2, dtype=torch.float64)  # n² would be 720 GB
    u = manifold.egrad2rgrad(x, torch.randn_like(x) / 1000)
    manifold.assert_check_vector_on_tangent(*manifold.retr_transp(x, u, u))


@every_dtype
@pytest.mark.parametrize("norm", [1e-9, 0.049, 0.25, 7.0])
def test_matrix_expm1_keeps_its_digits(dtype, norm):
    a = torch.randn(4, 4, dtype=dtype)
    a = a * (norm / a.norm())
    with mpmath.workdps(40):
        expected = mpmath.expm(mpmath.matrix(a.tolist())) - mpmath.eye(4)
        error = mpmath.mnorm(mpmath.matrix(matrix_expm1(a, 10).tolist()) - expected, "f")
        assert error < 6 * torch.finfo(dtype).eps * mpmath.mnorm(expected, "f")
    assert matrix_expm1(a * (100 / norm), 10).isnan().all()


@each(
    "case",
    {
        "tall": ((4, 2), torch.float64, False),
        "complex": ((3, 2), torch.complex128, False),
        "special": ((3, 3), torch.float64, True),
    },
)
def test_the_polar_factor_has_second_derivatives_at_repeated_singular_values(case):
    shape, dtype, special = case
    points = rt.Stiefel().random(2, *shape, dtype=dtype).detach()
    if special:
        points = points * torch.linalg.det(points)[:, None, None]
        points[1] = points[1] * torch.tensor([2, 2, -0.5])
    else:
        points[1] += torch.randn(shape, dtype=dtype)
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda a: polar_factor(a, special=special), points.clone().requires_grad_())


@every_kind
def test_a_matrix_of_low_rank_projects_with_a_finite_gradient(kind):
    space = space_of(kind)
    a = torch.zeros_like(space.random(2, dtype=torch.float32))
    a[1] = 1
    y = space.manifold.projx(a.requires_grad_())
    space.manifold.assert_check_point_on_manifold(y)
    assert torch.autograd.grad(y, a, torch.randn_like(y))[0].isfinite().all()


def exactly_orthonormal(x):
    x = mpmath.matrix(x.tolist())
    values, vectors = mpmath.eigh(x.H * x)
    return x * vectors * mpmath.diag([1 / mpmath.sqrt(value) for value in values]) * vectors.H


@pytest.mark.parametrize("kind", ["grassmann", "grassmann-complex", "special-orthogonal", "unitary"])
@pytest.mark.parametrize("apart", [1e-6, 1e-4, 1e-2, 1.0, 3.0])
def test_float32_distances_match_mpmath(kind, apart):
    space = space_of(kind)
    x = space.random(3)
    narrow = torch.complex64 if space.complex else torch.float32
    x, y = x.to(narrow), space.manifold.expmap(x, space.tangent(x, apart)).to(narrow)
    with mpmath.workdps(50):
        for a, b, found in zip(x, y, space.manifold.dist(x, y), strict=True):
            overlap = exactly_orthonormal(a).H * exactly_orthonormal(b)
            if "grassmann" in kind:
                cosines = mpmath.svd(overlap, compute_uv=False)
            else:
                cosines = mpmath.eigh((overlap + overlap.H) / 2, eigvals_only=True)
            expected = mpmath.norm([abs(mpmath.acos(cosine)) for cosine in cosines])
            assert abs(found.item() / expected - 1) < 4 * EPS


@pytest.mark.parametrize("kind", ["canonical", "euclidean-complex"])
@pytest.mark.parametrize("apart", [1e-4, 1.5])
def test_the_float32_stiefel_logarithm_ends_where_it_should(kind, apart):
    space = space_of(kind)
    manifold, x = space.manifold, space.random(4)
    narrow = torch.complex64 if space.complex else torch.float32
    x, y = x.to(narrow), manifold.expmap(x, space.tangent(x, apart)).to(narrow)
    start, end = manifold.projx(widened(x)), manifold.projx(widened(y))
    u = manifold.proju(start, widened(manifold.logmap(x, y)))
    assert torch.linalg.matrix_norm(manifold.expmap(start, u) - end).max() < 6 * EPS * apart


def test_the_stiefel_logarithm_differentiates_and_refuses_alike_when_compiled():
    space = space_of("euclidean-complex")
    manifold, x = space.manifold, space.random()
    y = manifold.expmap(x, space.tangent(x.expand(2, *x.shape))).requires_grad_()
    torch.compiler.reset()
    compiled = torch.compile(manifold.dist, fullgraph=True, backend="aot_eager")
    found = torch.autograd.grad(compiled(x.requires_grad_(), y).square().sum() / 2, (x, y))
    assert_close(manifold.egrad2rgrad(x, found[0]), -manifold.logmap(x, y).sum(0))
    assert_close(manifold.egrad2rgrad(y, found[1]), -manifold.logmap(y, x))
    for dist in (compiled, manifold.dist):
        for unreachable in (-x.expand_as(y), y * math.nan):
            with pytest.raises(ValueError, match="did not converge"):
                dist(x, unreachable.detach().contiguous().requires_grad_())


@pytest.mark.parametrize("kind", ["grassmann", "grassmann-complex"])
def test_grassmann_does_not_depend_on_the_basis(kind):
    space = space_of(kind)
    manifold, x, y = space.manifold, space.random(), space.random()
    turn, v = rt.Stiefel().random(x.shape[-1], x.shape[-1], dtype=x.dtype), space.tangent(x)
    angles = scipy.linalg.subspace_angles(x.numpy(), y.numpy())
    assert_close(manifold.dist(x, y @ turn).item(), np.linalg.norm(angles), 1e-7)
    assert manifold.dist(x, x @ turn) < 1e-14
    assert_close(manifold.logmap(x @ turn, y), manifold.logmap(x, y) @ turn)
    assert_close(manifold.transp(x, y @ turn, v), manifold.transp(x, y, v) @ turn)
    # Parallel transport is the rotation that takes x along the geodesic.
    u = manifold.logmap(x, y)
    rotation = torch.from_numpy(scipy.linalg.expm((u @ x.mH - x @ u.mH).numpy()))
    assert_close(manifold.transp(x, rotation @ x, v), rotation @ v)


@pytest.mark.parametrize("angle", [0.7, math.pi / 2])
def test_grassmann_at_repeated_and_right_angles(angle):
    manifold, axes = rt.Grassmann(), torch.eye(4, dtype=torch.float64)
    x, y = axes[:, :2], round(math.cos(angle), 15) * axes[:, :2] + math.sin(angle) * axes[:, 2:]
    end = manifold.expmap(x, manifold.logmap(x, y))
    assert_close(end @ end.T, y @ y.T)
    distance = manifold.dist(x, y.requires_grad_())
    assert_close(distance.item(), math.sqrt(2) * angle)
    assert torch.autograd.grad(distance, y)[0].isfinite().all()
    if angle < 1:
        assert torch.autograd.gradgradcheck(lambda y: manifold.logmap(x, y), y)


@every_dtype
@pytest.mark.parametrize(("size", "planes"), [(2, 1), (3, 1), (6, 1), (7, 3)])
def test_the_logarithm_of_a_rotation_is_accurate_up_to_a_half_turn(dtype, size, planes):
    group, eps = group_for(dtype), torch.finfo(dtype).eps
    gaps = torch.tensor([0, eps, 10 * eps, 100 * eps, eps**0.5, 0.1], dtype=torch.float64).repeat(30)
    angles = 3 * torch.rand(len(gaps), size // 2, dtype=torch.float64)
    angles[:, :planes] = math.pi - gaps[:, None]
    basis = group.random(len(gaps), size, size, dtype=torch.promote_types(dtype, torch.float64))
    basis[0] = torch.eye(size)
    turns, first = torch.eye(size, dtype=torch.float64).repeat(len(gaps), 1, 1), 2 * torch.arange(size // 2)
    turns[:, first, first] = turns[:, first + 1, first + 1] = angles.cos()
    turns[:, first + 1, first], turns[:, first, first + 1] = angles.sin(), -angles.sin()
    x, y = torch.eye(size, dtype=dtype), (basis @ turns.to(basis) @ basis.mH).to(dtype).requires_grad_()
    u = group.logmap(x, y)
    assert_close(group.expmap(x, u), y, 60 * eps)
    assert_close(group.norm(x, u).double(), math.sqrt(2) * angles.norm(dim=-1), 20 * eps)
    assert torch.autograd.grad(group.norm(x, u).sum(), y)[0].isfinite().all()


@pytest.mark.parametrize("kind", ["special-orthogonal", "unitary"])
def test_far_rotations_match_scipy_and_have_second_derivatives(kind):
    space = space_of(kind)
    manifold, x, y = space.manifold, space.random(), space.random()
    assert_close(manifold.logmap(x, y).numpy(), x.numpy() @ scipy.linalg.logm((x.mH @ y).numpy()))
    u, t = space.tangent(y), torch.zeros((), dtype=torch.float64, requires_grad=True)
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda t: manifold.logmap(x, manifold.retr(y, t * u)), t, fast_mode=True)


def test_special_orthogonal_sees_and_mends_a_reflection():
    group, a = rt.SpecialOrthogonal(), torch.randn(20, 3, 3, dtype=torch.float64)
    for found, matrix in zip(group.projx(a), a, strict=True):
        assert_close(found.numpy(), Rotation.align_vectors(matrix.T.numpy(), np.eye(3))[0].as_matrix())
    with pytest.raises(ValueError, match="determinant is negative"):
        group.assert_check_point_on_manifold(-torch.eye(3))
    layer = rt.constrain(nn.Conv1d(2, 4, 2), "weight", group)
    fitted = rt.manifold_of(layer.weight)
    assert fitted.check_point_on_manifold(layer.weight)
    assert not fitted.check_point_on_manifold(layer.weight[[1, 0, 2, 3]])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rt.SpecialOrthogonal().random(3, 2), ValueError, "square"),
        (lambda: rt.SpecialOrthogonal().random(3, 3, dtype=torch.complex64), TypeError, "real"),
        (lambda: rt.Unitary().random(3, 3, dtype=torch.float32), TypeError, "complex"),
        (lambda: rt.Grassmann().random(2, 3), ValueError, "transpose"),
        (lambda: rt.Grassmann(retraction="svd"), ValueError, "cayley"),
        (lambda: rt.EuclideanStiefelExact(canonical=True), ValueError, "contradicts"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_geoopt_spellings():
    exact = rt.EuclideanStiefelExact()
    x = exact.random_naive(2, 5, 3, dtype=torch.float64)
    u = exact.proju(x, torch.randn_like(x))
    assert rt.manifold_of(x) is exact
    assert torch.equal(exact.retr(x, u), rt.EuclideanStiefel().expmap(x, u))
    assert exact._stacking_key == rt.EuclideanStiefelExact()._stacking_key
    exact.load_state_dict({}, strict=True)


@every_retraction
def test_descent_finds_the_leading_subspace_of_a_hermitian_matrix(retraction):
    basis, values = rt.Unitary().random(6, 6, dtype=torch.complex128), torch.tensor([3, 3, 1, 0.5, 0, 0])
    matrix, manifold = (basis * values @ basis.mH).detach(), rt.Grassmann(retraction=retraction)
    x = rt.ManifoldParameter(manifold.random(6, 2, dtype=torch.complex128))
    optimizer = rt.optim.RiemannianSGD([x], lr=0.15, momentum=0.1)
    for _ in range(60):
        optimizer.zero_grad()
        (-torch.trace(x.mH @ matrix @ x).real).backward()
        optimizer.step()
    assert manifold.dist(x, basis[:, :2]) < 1e-10
