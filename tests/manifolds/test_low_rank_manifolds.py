"""FixedRank and PSDFixedRank, against mpmath, SciPy and known optima."""

import mpmath
import pytest
import scipy.linalg
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import riemtorch as rt
from tests.support.catalogue import Space, assert_close, each

both_manifolds = each("manifold", {"general": rt.FixedRank(12, 9, 3), "psd": rt.PSDFixedRank(12, 3)})


def space_of(manifold):
    return Space(manifold, manifold.point_shape)


def orthonormal(*shape):
    return rt.Stiefel().random(*shape, dtype=torch.float64).detach()


def with_spectrum(manifold, values):
    """A matrix of the manifold's shape, but of any rank."""
    left = orthonormal(getattr(manifold, "m", manifold.n), len(values))
    right = left if isinstance(manifold, rt.PSDFixedRank) else orthonormal(manifold.n, len(values))
    return left * torch.as_tensor(values) @ right.T


def fit(manifold, start, matrix, steps, mask=1, make=rt.optim.RiemannianSGD, **options):
    """The matrix found, and the loss before each step."""
    param, losses = rt.ManifoldParameter(start.detach().float(), manifold), []
    optimizer = make([param], **options)
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(((manifold.to_dense(param) - matrix.float()) * mask).square().sum() / 2)
        losses[-1].backward()
        optimizer.step()
    return manifold.to_dense(param.detach()).double(), torch.stack(losses).detach()


@both_manifolds
def test_approximation_reaches_the_truncated_svd(manifold):
    matrix = with_spectrum(manifold, [1, 0.8, 0.6, 0.3, 0.2, 0.1])
    left, values, right = map(torch.from_numpy, scipy.linalg.svd(matrix.numpy()))
    best = left[:, :3] * values[:3] @ right[:3]
    assert_close(manifold.to_dense(manifold.from_dense(matrix)), best)
    assert_close(fit(manifold, space_of(manifold).random(), matrix, 150, lr=0.3)[0], best, 1e-6)


@pytest.mark.parametrize(
    ("manifold", "spectrum", "lr"),
    [(rt.FixedRank(200, 150, 3), [1, 0.5, 0.2], 0.6), (rt.PSDFixedRank(60, 3), [1, 0.7, 0.4], 0.5)],
    ids=["general", "psd"],
)
def test_completion_recovers_the_hidden_entries(manifold, spectrum, lr):
    truth = with_spectrum(manifold, spectrum)
    seen = torch.rand(truth.shape) < 0.5
    found, _ = fit(manifold, manifold.from_dense(2 * truth * seen), truth, 300, seen, lr=lr)
    assert (found - truth).norm() < 1e-5 * truth.norm()


def test_descent_is_as_fast_for_the_least_singular_value_as_for_the_largest():
    manifold, spectrum = rt.FixedRank(12, 9, 3), torch.tensor([1, 1e-2, 1e-4], dtype=torch.float64)
    found, _ = fit(manifold, space_of(manifold).random(), with_spectrum(manifold, spectrum), 60, lr=0.5)
    assert_close(torch.linalg.svdvals(found)[:3], spectrum, 5e-7)


@pytest.mark.parametrize("scale", [0, 1e-6])
def test_descent_from_a_tiny_matrix_does_not_overshoot(scale):
    manifold = rt.FixedRank(12, 9, 3)
    truth = with_spectrum(manifold, [1, 0.5, 0.2])
    found, losses = fit(manifold, manifold.from_dense(scale * torch.randn(12, 9)), truth, 80, lr=0.5)
    assert losses.max() == losses[0]
    assert_close(found, truth, 1e-5)


@both_manifolds
def test_a_rank_that_is_too_high_does_no_harm(manifold):
    truth = with_spectrum(manifold, [1.0])
    found, _ = fit(manifold, space_of(manifold).random(), truth, 200, lr=0.2, momentum=0.8)
    assert_close(found, truth, 1e-3)


def test_factors_stay_well_conditioned_under_noisy_steps():
    manifold = rt.FixedRank(12, 9, 3)
    truth, param = with_spectrum(manifold, [1.0]), space_of(manifold).parameter()
    optimizer = rt.optim.RiemannianSGD([param], lr=0.3)
    for _ in range(500):
        optimizer.zero_grad()
        (manifold.to_dense(param) - truth + 0.01 * torch.randn_like(truth)).square().sum().backward()
        optimizer.step()
    left, right = manifold.unpack_tensor(param.detach())
    assert left.norm() * right.norm() < 10 * (left @ right.T).norm()


def regauged(manifold, *stacks):
    """Other factors of the same matrices."""
    turn = orthonormal(3, 3)
    if isinstance(manifold, rt.PSDFixedRank):
        return [stack @ turn for stack in stacks]
    turn = turn * torch.tensor([0.2, 1, 30]) @ orthonormal(3, 3)
    pairs = map(manifold.unpack_tensor, stacks)
    return [manifold.pack_point(left @ turn, right @ turn.inverse().T) for left, right in pairs]


@both_manifolds
def test_nothing_depends_on_the_choice_of_factors(manifold):
    space = space_of(manifold)
    x, y = space.random(2), space.random(2)
    u, v = space.tangent(x), space.tangent(x)

    def observe(x, u, v, y):
        carried = torch.func.jvp(manifold.to_dense, (y,), (manifold.transp(x, y, v),))[1]
        manifold.assert_check_vector_on_tangent(x, u)
        return manifold.inner(x, u, v), manifold.to_dense(manifold.retr(x, u)), carried

    assert_close(observe(*regauged(manifold, x, u, v), *regauged(manifold, y)), observe(x, u, v, y), 1e-9)


def test_the_metric_is_the_scaled_one():
    space = space_of(rt.FixedRank(12, 9, 3))
    x = space.random()
    u = space.tangent(x)
    (left, right), (d_left, d_right) = map(space.manifold.unpack_tensor, (x, u))
    expected = (d_left @ right.T).square().sum() + (left @ d_right.T).square().sum()
    assert_close(space.manifold.inner(x, u), expected)


@both_manifolds
@pytest.mark.parametrize("condition", [1, 1e4])
def test_tangent_projection_is_accurate_in_float32(manifold, condition):
    x = manifold.from_dense(with_spectrum(manifold, [1, 1 / condition, 1 / condition])) @ orthonormal(3, 3)
    x, u = x.float(), torch.randn(x.shape)
    exact = manifold.proju(x.double(), u.double())
    error = manifold.norm(x.double(), manifold.proju(x, u) - exact)
    assert error < 1e-6 * condition**0.5 * manifold.norm(x.double(), exact)


def test_psd_projection_matches_scipy():
    y, u = torch.randn(2, 12, 3, dtype=torch.float64)
    spin = scipy.linalg.solve_continuous_lyapunov((y.T @ y).numpy(), (y.T @ u - u.T @ y).numpy())
    assert_close(rt.PSDFixedRank(12, 3).proju(y, u), u - y @ torch.from_numpy(spin))


@mpmath.workdps(60)
def bures_wasserstein(x, y):
    a, b = mpmath.matrix(x.tolist()), mpmath.matrix(y.tolist())
    fidelity = mpmath.fsum(mpmath.svd_r(a.T * b, compute_uv=False))
    return float(mpmath.sqrt(mpmath.mnorm(a, "f") ** 2 + mpmath.mnorm(b, "f") ** 2 - 2 * fidelity))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("apart", [1e-6, 1e-3, 1, 100])
def test_psd_distance_matches_mpmath(dtype, apart):
    manifold = rt.PSDFixedRank(6, 3)
    xs = torch.randn(6, 6, 3, dtype=dtype)
    xs[3:] = xs[3:] * torch.tensor([1, 0.1, 0.01]) @ orthonormal(3, 3).to(dtype)
    for x, y in zip(xs, xs + apart * torch.randn_like(xs), strict=True):
        exact = bures_wasserstein(x, y)
        assert abs(manifold.dist(x, y) - exact) <= 8 * torch.finfo(dtype).eps * exact


@pytest.mark.parametrize("condition", [1e4, 1e6])
@pytest.mark.parametrize("apart", [1e-6, 1e-4, 1])
def test_psd_distance_of_ill_conditioned_factors_matches_mpmath(condition, apart):
    manifold = rt.PSDFixedRank(6, 3)
    xs = orthonormal(6, 6, 3) * torch.tensor([1, 2 / condition, 1 / condition]) @ orthonormal(6, 3, 3)
    ys = (xs + apart * torch.randn_like(xs)) @ orthonormal(6, 3, 3)
    for x, y in zip(xs.float(), ys.float(), strict=True):
        exact = bures_wasserstein(x, y)
        assert abs(manifold.dist(x, y) - exact) <= 8 * torch.finfo(x.dtype).eps * exact


def test_psd_distance_ignores_reflections_and_takes_orthogonal_ranges():
    manifold, basis = rt.PSDFixedRank(6, 3), orthonormal(20, 6, 6).float()
    x, y = basis[..., :3], basis[..., 3:]
    assert manifold.dist(x, -x.flip(-1)).max() < 1e-6
    assert_close(manifold.dist(x, y), torch.full((20,), 6**0.5), 1e-6)
    axes = torch.eye(6).requires_grad_()
    distance = manifold.dist(axes[:, :3], axes[:, 3:])
    assert_close(distance.item(), 6**0.5, 1e-6)
    assert torch.autograd.grad(distance, axes)[0].isfinite().all()


@both_manifolds
def test_long_steps_and_lost_rank(manifold):
    space = space_of(manifold)
    x = space.random(20, dtype=torch.float32)
    manifold.assert_check_point_on_manifold(manifold.retr(x, space.tangent(x, 1e3)))
    assert torch.equal(manifold.projx(x), x)
    x[..., 2] = x[..., 0]
    x[0] = 0
    assert "lacks full rank" in manifold.check_point_on_manifold(x, explain=True)[1]
    assert manifold.retr(x, manifold.egrad2rgrad(x, x)).isfinite().all()
    manifold.assert_check_point_on_manifold(manifold.projx(x))
    assert_close(manifold.to_dense(manifold.projx(x)), manifold.to_dense(x), 1e-3)


def test_tall_factors_that_have_lost_rank_give_bounded_frames():
    manifold = rt.FixedRank(20000, 4, 4)
    left = (torch.randn(30, 20000, 1) + 3) * (torch.randn(30, 1, 4) + 1)
    x = manifold.pack_point(left, torch.eye(4))
    z = torch.randn_like(x)
    assert (manifold._project_frame(x, z).norm(dim=(1, 2)) <= z.norm(dim=(1, 2)) * 1.0001).all()


def test_psd_from_dense_drops_negative_eigenvalues():
    manifold, basis = rt.PSDFixedRank(5, 2), orthonormal(5, 3)
    x = manifold.from_dense(basis * torch.tensor([2, -9, -1]) @ basis.T)
    manifold.assert_check_point_on_manifold(x)
    assert_close(manifold.to_dense(x), 2 * basis[:, :1] @ basis[:, :1].T)


@both_manifolds
def test_decay_shrinks_the_matrix(manifold):
    param = space_of(manifold).parameter()
    before, param.grad = manifold.to_dense(param.detach()), torch.zeros_like(param)
    rt.optim.RiemannianAdam([param], lr=0.01, weight_decay=0.1, decoupled_weight_decay=True).step()
    assert_close(manifold.to_dense(param.detach()), 0.999 * before, 1e-6)


@each("manifold", {"general": rt.FixedRank(300, 200, 2), "psd": rt.PSDFixedRank(300, 2)})
def test_a_step_forms_no_dense_matrix_and_calls_no_decomposition_that_waits(manifold):
    param, sizes, names = space_of(manifold).parameter(), [], set()
    optimizer, param.grad = rt.optim.RiemannianAdam([param]), torch.randn_like(param)
    optimizer.step()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            names.add(operation.overloadpacket.__name__)
            sizes.extend(argument.numel() for argument in args if torch.is_tensor(argument))
            return operation(*args, **(kwargs or {}))

    with Watch():
        optimizer.step()
    assert max(sizes) == param.numel()
    assert not names & {"_linalg_svd", "_linalg_eigh", "linalg_qr", "_linalg_check_errors"}


@both_manifolds
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(manifold, dtype):
    x = space_of(manifold).random(dtype=dtype)
    u = manifold.egrad2rgrad(x=x, u=torch.randn_like(x) / 20)
    y, carried = manifold.retr_transp(x, u, u)
    assert y.dtype == carried.dtype == dtype
    manifold.assert_check_vector_on_tangent(y, carried)


@both_manifolds
def test_constrain_takes_factors_and_refuses_a_dense_weight(manifold):
    layer = nn.Linear(manifold.n, 12)
    with pytest.raises(ValueError, match="from_dense"):
        rt.constrain(layer, "weight", manifold)
    assert rt.manifold_of(layer.weight) is None
    table = nn.Embedding(*manifold.point_shape)
    assert rt.manifold_of(rt.constrain(table, "weight", manifold).weight) is manifold


def test_constrain_refuses_a_square_weight_that_it_would_not_make_psd():
    with pytest.raises(ValueError, match="holds factors"):
        rt.constrain(nn.Linear(4, 4), "weight", rt.PSDFixedRank(4, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rt.FixedRank(4, 3, 4), "at most 3"),
        (lambda: rt.FixedRank(4, 0, 1), "n must be a positive integer"),
        (lambda: rt.PSDFixedRank(4, 1.5), "rank must be a positive integer"),
        (lambda: rt.FixedRank(4, 3, 2).random(4, 3), r"factors, of shape \(7, 2\)"),
        (lambda: rt.PSDFixedRank(4, 2).to_dense(torch.eye(4)), "from_dense"),
        (lambda: rt.FixedRank(4, 3, 2).from_dense(torch.ones(3, 4)), r"shape \(4, 3\)"),
        (lambda: rt.PSDFixedRank(2, 1).from_dense(torch.full((2, 2), torch.nan)), "missing entries"),
        (lambda: rt.FixedRank(4, 3, 2).pack_point(torch.ones(3, 2), torch.ones(4, 2)), "two factors"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
