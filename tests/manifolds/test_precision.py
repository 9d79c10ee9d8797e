"""Every operation of every manifold in half precision and under autocast, against float64."""

import copy
import math
import threading

import mpmath
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import riemtorch as rt
from riemtorch.linalg.precision import full_precision
from riemtorch.manifolds.internals import operations
from tests.support.catalogue import SPACES, assert_close, each, every_space, seed_torch
from tests.support.simulation import tf32

quick = settings(max_examples=2, phases=[Phase.generate])
HALF = [torch.float16, torch.bfloat16]
every_half = pytest.mark.parametrize("dtype", HALF, ids=str)
# By their arguments: points x and y, tangents u and v at x, a frame z, a tangent o at the origin, a
# matrix m, and numbers t and f.
ARGUMENTS = {
    "x": "projx refit _starting_points toward_origin antipode lambda_x logmap0 logmap0back dist0 inv_sproj "
    "to_dense to_poincare weighted_midpoint",
    "xu": "retr expmap geodesic_flow norm component_inner acc _velocity to_frame transp0back",
    "xy": "proju egrad2rgrad _egrad2frame logmap dist dist2 cdist vector_dist mobius_add mobius_sub mobius_coadd "
    "mobius_cosub",
    "xuv": "inner retr_transp expmap_transp transp_follow_retr transp_follow_expmap",
    "xyv": "transp gyration dist2plane",
    "xz": "from_frame _project_frame frame_step",
    "xyf": "interpolate",
    "o": "expmap0 inner0",
    "xo": "transp0",
    "tx": "mobius_scalar_mul mobius_pointwise_mul",
    "mx": "mobius_matvec",
    "txy": "geodesic",
    "txu": "geodesic_unit",
    "s": "sproj",
    "b": "from_poincare",
    "d": "from_dense",
}
GIVE_POINTS = {
    name for key, names in operations._SIGNATURES.items() if key.endswith("p") for name in names.split()
}


def test_the_table_lists_every_operation():
    listed = {name for names in ARGUMENTS.values() for name in names.split()}
    assert listed >= {name for names in operations._SIGNATURES.values() for name in names.split()}


def inputs(space, dtype):
    """Values that this dtype holds exactly."""
    manifold, x = space.manifold, space.random().expand(3, *space.point)
    x = manifold.retr(x, space.tangent(x, 0.3))  # Stiefel's logmap reaches only so far
    u, v = space.tangent(x), space.tangent(x)
    values = {"x": x, "y": manifold.retr(x, space.tangent(x)), "u": u, "v": v, "z": manifold.to_frame(x, u)}
    values |= {"t": torch.full((3, 1), 0.7), "m": torch.randn(*x.shape[-1:] * 2) / 3}
    for letter, name, source in [
        ("o", "logmap0", x),
        ("s", "inv_sproj", x),
        ("b", "to_poincare", x),
        ("d", "to_dense", x),
    ]:
        values |= {letter: getattr(manifold, name)(source)} if hasattr(manifold, name) else {}
    return {
        letter: (manifold.cast(value, dtype) if letter in "xy" else value.to(dtype)).detach()
        for letter, value in values.items()
        if value.is_complex() == dtype.is_complex
    }


def results(manifold, values):
    for letters, names in ARGUMENTS.items():
        for name in filter(lambda name: hasattr(manifold, name), names.split()):
            try:
                result = getattr(manifold, name)(
                    *(0.3 if letter == "f" else values[letter] for letter in letters)
                )
            except NotImplementedError:
                continue
            for index, part in enumerate(result if isinstance(result, tuple) else [result]):
                if part is not None:
                    yield name, index, part


def in_float64(values):
    return {
        name: value.to(torch.complex128 if value.is_complex() else torch.float64)
        for name, value in values.items()
    }


def assert_agree(space, found, exact, dtype, tolerance):
    assert len(found) == len(exact) > 20
    for (name, index, value), (_, _, expected) in zip(found, exact, strict=True):
        assert value.dtype.to_real() == dtype, name
        if "sproj" in name and space.manifold.k == 0 and dtype is torch.float16:
            continue  # flat space is embedded as a sphere that is too large for it
        # Factors are found only up to their signs.
        same = space.invariant if name == "from_dense" else lambda x: x
        error = (same(value.to(expected.dtype)) - same(expected)).abs().max()
        assert error <= tolerance * max(expected.abs().max(), 1), name
        if name in GIVE_POINTS and not index:
            space.manifold.assert_check_point_on_manifold(value)


@each("space", {name: space for name, space in SPACES.items() if not space.complex})
@every_half
@quick
@given(seed=st.integers(0, 2**31))
def test_half_precision_rounds_the_result_alone(space, dtype, seed):
    seed_torch(seed)
    values = inputs(space, dtype)
    found, exact = list(results(space.manifold, values)), list(results(space.manifold, in_float64(values)))
    assert_agree(space, found, exact, dtype, 3 * torch.finfo(dtype).eps)


@every_space
@pytest.mark.parametrize("setting", [*HALF, "tf32"], ids=str)
@quick
@given(seed=st.integers(0, 2**31))
def test_autocast_and_tf32_change_nothing(space, setting, seed):
    seed_torch(seed)
    values = inputs(space, torch.complex64 if space.complex else torch.float32)
    with tf32() if setting == "tf32" else torch.autocast("cpu", setting):
        found = list(results(space.manifold, values))
    assert_agree(space, found, list(results(space.manifold, in_float64(values))), torch.float32, 1e-4)


@every_half
def test_under_autocast_a_layers_output_becomes_a_float32_point(dtype):
    u = torch.tensor([0.0, 12.0, 9.0], dtype=dtype)
    with torch.autocast("cpu", dtype):
        x = rt.Lorentz().expmap0(u)
    assert_close(x / math.cosh(15), torch.tensor([1, 0.8, 0.6]), 1e-5)


def test_long_and_short_vectors_in_float16():
    ball, u = rt.PoincareBall(), torch.tensor([0.0, 180, 240]).half()
    assert_close(ball.expmap0(u), torch.tensor([0, 0.6, 0.8]).half(), 3e-3)
    assert ball.norm(0 * u, u).item() == 600
    assert ball.dist0(torch.tensor([6e-5, 8e-5]).half()).item() == pytest.approx(2e-4, rel=2e-3)
    far = rt.Lorentz().expmap0(u / 10)  # at radius 30, which float16 cannot hold
    assert_close(far.float() / far[0], torch.tensor([1, 0.6, 0.8]), 2e-3)
    columns = ball.expmap0(u[:, None].expand(3, 2), dim=0)
    assert torch.equal(columns[:, 1], ball.expmap0(u))


BALL = rt.PoincareBall(0.5)
WITH_A_RIM = {
    "ball": BALL,
    "learned": rt.PoincareBall(0.5, learnable=True),
    "stereographic": rt.Stereographic(-0.5),
    "scaled": rt.Scaled(BALL, 1.5),
    "product": rt.ProductManifold((BALL, 6)),
}


def at_radius_nine(count=300):
    return BALL.expmap0(nn.functional.normalize(torch.randn(count, 6), dim=-1) * 4.5 * 2**0.5)


@each("manifold", WITH_A_RIM)
@every_half
@pytest.mark.parametrize("back_in_float32", [False, True])
def test_points_that_were_rounded_onto_the_rim_give_finite_values_and_gradients(
    manifold, dtype, back_in_float32
):
    x = at_radius_nine().to(dtype)
    x = (x.float() if back_in_float32 else x).requires_grad_()
    assert not BALL.check_point_on_manifold(x)
    y = x.detach().roll(1, 0)
    values = [manifold.dist(x, y), manifold.dist2(x, y), manifold.logmap(x, y), manifold.cdist(x, y[:1])]
    values += (
        [manifold.dist0(x), manifold.logmap0(x), manifold.mobius_add(x, y)]
        if hasattr(manifold, "dist0")
        else []
    )
    for value in values:
        assert value.isfinite().all()
        assert torch.autograd.grad(value.float().mean(), x)[0].isfinite().all()
    assert (values[0] > 10).all()
    assert manifold.dist(1.1 * x, y).isnan().all()  # that is more than rounding


@each("manifold", WITH_A_RIM)
@every_half
def test_a_cast_keeps_points_inside(manifold, dtype):
    points, manifold = at_radius_nine(), copy.deepcopy(manifold)
    table = rt.nn.ManifoldEmbedding.from_pretrained(points, manifold)
    casts = [rt.ManifoldTensor(points, manifold).to(dtype), table.weight.to(dtype)]
    for cast in (*casts, table.to(dtype).weight, table.float().weight):
        BALL.assert_check_point_on_manifold(cast)
        assert_close(cast.float(), points, 4 * torch.finfo(dtype).eps)


def test_a_cast_from_float64_keeps_far_points_inside_and_matrices_definite():
    module = nn.Module()
    module.far = rt.ManifoldParameter(BALL.expmap0(20 * torch.randn(200, 6).double()), BALL)
    factors = torch.randn(200, 3, 2).double()
    module.thin = rt.ManifoldParameter(
        factors @ factors.mT + 1e-12 * torch.eye(3), rt.SymmetricPositiveDefinite()
    )
    for param in module.float().parameters():
        param.manifold.assert_check_point_on_manifold(param)


def test_master_points_beyond_the_reach_of_half_precision_survive_another_rounding():
    """The stored point may have been pulled inside with other roundings, as on another device."""
    param = rt.ManifoldParameter(BALL.cast(master := at_radius_nine(20), torch.bfloat16), BALL)
    optimizer = rt.optim.RiemannianSGD([param], lr=0.0)
    optimizer.state[param]["master"].copy_(master)
    param.data = (master * (1 - 1.5 * torch.finfo(torch.bfloat16).eps)).bfloat16()
    param.grad = torch.zeros_like(param)
    optimizer.step()
    assert torch.equal(optimizer.state[param]["master"], master)


@pytest.mark.parametrize("radius", [21, 25, 40, 44])
@pytest.mark.parametrize("angle", [0.3, math.pi / 2, 3.0])
def test_far_lorentz_points_in_float32(radius, angle):
    manifold = rt.Lorentz()
    x = manifold.expmap0(radius * torch.tensor([0, 0.6, 0.8])).requires_grad_()
    turned = math.acos(0.6) + angle
    y = manifold.expmap0(radius * torch.tensor([0, math.cos(turned), math.sin(turned)]))
    exact = float(mpmath.acosh(mpmath.cosh(radius) ** 2 - mpmath.sinh(radius) ** 2 * mpmath.cos(angle)))
    assert manifold.dist(x, y).item() == pytest.approx(exact, rel=1e-6)
    assert manifold.dist2(x, y).item() == pytest.approx(exact**2, rel=2e-6)
    assert_close(manifold.logmap(x, y).double() / x[0], manifold.logmap(x.double(), y.double()) / x[0], 1e-4)
    (gradient,) = torch.autograd.grad(manifold.dist(x, y), x)
    (expected,) = torch.autograd.grad(manifold.dist(x.double(), y.double()), x)
    assert_close(gradient * x[0], expected * x[0], 1e-4)


def test_a_thread_that_leaves_does_not_take_full_precision_from_another():
    inside, first_has_left, seen = threading.Event(), threading.Event(), []

    def second():
        with full_precision(torch.device("cpu")):
            inside.set()
            first_has_left.wait()
            seen.append(torch.get_float32_matmul_precision())

    thread = threading.Thread(target=second)
    with tf32():  # which checks that the setting comes back
        with full_precision(torch.device("cpu")):
            thread.start()
            inside.wait()
        first_has_left.set()
        thread.join()
    assert seen == ["highest"]


def test_a_users_manifold_with_half_precision_tensors_is_given_half_precision():
    class Ellipsoid(rt.Sphere):
        def projx(self, x):
            return x / (x @ self.axes).norm(dim=-1, keepdim=True)

    manifold = Ellipsoid()
    manifold.register_buffer("axes", 2 * torch.eye(2))
    assert manifold.bfloat16().projx(torch.tensor([3.0, 0]).bfloat16()).tolist() == [0.5, 0]
