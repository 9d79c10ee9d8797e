"""`stereographic.math` and `lorentz.math`: a curvature for each item, with gradients."""

import inspect

import mpmath as mp
import pytest
import torch

import riemtorch as rt
import riemtorch.manifolds.stereographic.math as pmath
from riemtorch.manifolds.lorentz import math as lmath
from tests.support.catalogue import assert_close, each

pytestmark = pytest.mark.usefixtures("in_float64")

BOTH_SIGNS, POSITIVE = [-1.3, -1e-9, 0.0, 0.6], [0.3, 1.0, 2.0, 4.0]
# Each function's arguments: x and y are points, u and v tangents at x, w any vector, o a tangent at the origin.
SHARED = {
    "dist": "xy", "dist0": "x", "expmap": "xu", "expmap0": "o", "logmap": "xy", "logmap0": "x", "egrad2rgrad": "xw",
    "parallel_transport": "xyu", "parallel_transport0": "xo", "parallel_transport0back": "xu", "geodesic_unit": "txu",
}  # fmt: skip
STEREOGRAPHIC = SHARED | {
    "lambda_x": "x", "inner": "xuv", "norm": "xu", "dist2plane": "xyu", "geodesic": "txy", "gyration": "xyu",
    "mobius_add": "xy", "mobius_sub": "xy", "mobius_coadd": "xy", "mobius_cosub": "xy", "mobius_scalar_mul": "tx",
    "mobius_pointwise_mul": "wx", "mobius_matvec": "mx", "mobius_fn_apply": "fx", "mobius_fn_apply_chain": "xff",
    "antipode": "x", "sproj": "x", "inv_sproj": "x",
}  # fmt: skip
LORENTZ = SHARED | {"inner0": "w", "logmap0back": "x", "project": "w", "project_u": "xw"}
CASES = {f"stereographic-{name}": (pmath, name) for name in STEREOGRAPHIC} | {
    f"lorentz-{name}": (lmath, name) for name in LORENTZ
}
NOT_SMOOTH_AT_ZERO = ("antipode", "sproj", "inv_sproj")


def method_name(name):
    return {"project": "projx", "project_u": "proju"}.get(name, name.replace("parallel_transport", "transp"))


def problem(module, name):
    """A manifold for each of four items, their k as a column, and the arguments, with a row for each item."""
    kind, numbers, table = (
        (rt.Stereographic, BOTH_SIGNS, STEREOGRAPHIC) if module is pmath else (rt.Lorentz, POSITIVE, LORENTZ)
    )
    spaces = [kind(k) for k in numbers]
    x, y = (torch.stack([space.random(3, std=0.4) for space in spaces]) for _ in "xy")
    u, v = (
        torch.stack([space.proju(row, 0.2 * torch.randn(3)) for space, row in zip(spaces, x, strict=True)])
        for _ in "uv"
    )
    w = torch.randn(4, 3) / 3
    values = {
        "x": x,
        "y": y,
        "u": u,
        "v": v,
        "w": w,
        "o": w * torch.tensor([0, 1, 1]),
        "t": torch.rand(4, 1),
        "m": torch.randn(2, 3) / 2,
        "f": torch.sin,
    }
    return (
        spaces,
        torch.tensor(numbers)[:, None],
        {i: (letter, values[letter]) for i, letter in enumerate(table[name])}.values(),
    )


@each("module,name", CASES)
def test_a_batch_equals_a_manifold_for_each_item(module, name):
    spaces, k, arguments = problem(module, name)
    function = getattr(module, name)
    want = torch.stack(
        [
            getattr(space, method_name(name))(
                *(value if letter in "mf" else value[i] for letter, value in arguments)
            )
            for i, space in enumerate(spaces)
        ]
    )
    assert_close(function(*(value for _, value in arguments), k=k), want)
    narrow = [value if letter == "f" else value.float() for letter, value in arguments]
    assert_close(function(*narrow, k=k), want.float(), 1e-5)
    if "dim" in (parameters := inspect.signature(function).parameters):
        columns = [value if letter in "mf" else value.T for letter, value in arguments]
        assert_close(function(*columns, k=k.T, dim=0), want.movedim(-1, 0))
        if "keepdim" in parameters:
            assert_close(function(*columns, k=k.T, dim=0, keepdim=True), want[None])


@each("module,name", CASES)
def test_gradients_reach_k(module, name):
    _, k, arguments = problem(module, name)
    if name in NOT_SMOOTH_AT_ZERO:
        k = torch.tensor([[-1.3], [-0.2], [0.1], [0.6]])
    values = [value for _, value in arguments]
    assert torch.autograd.gradcheck(
        lambda k: getattr(module, name)(*values, k=k), k.requires_grad_(), fast_mode=True
    )


def test_one_point_under_many_curvatures_and_one_curvature_with_a_gradient():
    x, y, k = torch.tensor([0.1, 0.2, 0.3]), torch.tensor([0.4, -0.2, 0.1]), torch.tensor(POSITIVE)[:, None]
    assert_close(lmath.project(x, k=k)[:, 0], (k[:, 0] + 0.13).sqrt())
    assert_close(pmath.lambda_x(x, k=k), 2 / (1 + 0.14 * k[:, 0]))
    assert torch.autograd.gradcheck(
        lambda k: pmath.dist(x, y, k=k), torch.zeros((), requires_grad=True), check_forward_ad=True
    )
    assert_close(torch.vmap(lambda k: pmath.dist(x, y, k=k))(k[:, 0]), pmath.dist(x, y, k=k))


def test_a_k_along_the_coordinates_is_refused():
    for function in (pmath.expmap0, lmath.dist0):
        with pytest.raises(ValueError, match="size 1 along the axis"):
            function(torch.zeros(3, 3), k=torch.ones(3))


def test_midpoints_of_each_curvature():
    k, xs, weights = torch.tensor(BOTH_SIGNS).view(4, 1, 1), torch.randn(4, 5, 3) / 5, torch.randn(4, 5) + 2
    options = {"lincomb": True, "posweight": True}
    want = torch.stack(
        [
            rt.Stereographic(BOTH_SIGNS[i]).weighted_midpoint(xs[i], weights[i] / 9, **options)
            for i in range(4)
        ]
    )
    assert_close(pmath.weighted_midpoint(xs, weights / 9, k=k, reducedim=[1], **options), want)
    turned = pmath.weighted_midpoint(
        xs.movedim(2, 0), weights / 9, k=k.movedim(2, 0), reducedim=[2], dim=0, **options
    )
    assert_close(turned, want.T)
    with pytest.raises(ValueError, match="different curvatures"):
        pmath.weighted_midpoint(xs, k=k)


@pytest.mark.parametrize(("dtype", "eps"), [(torch.float32, 4e-3), (torch.float64, 1e-5)])
def test_project_clips_only_on_a_ball(dtype, eps):
    x, k = torch.tensor([[0.6, 0.8]], dtype=dtype), torch.tensor([[-4.0], [-1], [-0.5], [0], [9]])
    assert_close(pmath.project(x, k=k), x * x.new_tensor([[(1 - eps) / 2], [1 - eps], [1], [1], [1]]), 1e-6)
    assert_close(pmath.project(x.T, k=-1.0, eps=0.1, dim=0), 0.9 * x.T, 1e-6)


@pytest.mark.parametrize("dim", [0, -1])
def test_half_precision_stays_inside_each_ball(dim):
    c, u = torch.linspace(0.5, 4, 8)[:, None], 30 * torch.randn(8, 8, dtype=torch.bfloat16)
    x = pmath.expmap0(u.movedim(-1, dim), k=-c.movedim(-1, dim), dim=dim).movedim(dim, -1)
    reach = x.double().norm(dim=-1, keepdim=True) * c.sqrt()
    assert x.dtype == torch.bfloat16 and reach.max() < 1 and reach.min() > 0.97


@each(
    "name,function",
    {
        name: (name, function)
        for name, function in {
            "tan_k": mp.tan,
            "artan_k": mp.atan,
            "sin_k": mp.sin,
            "arsin_k": mp.asin,
        }.items()
    },
)
def test_scalar_functions_and_their_taylor_polynomials(name, function):
    def exact(x, k):
        root = mp.sqrt(mp.mpc(k))
        return (function(root * x) / root).real if k else mp.mpf(x)

    xs = [-0.8, 0.0, 1e-5, 0.5]
    x, k = torch.tensor(xs), torch.tensor(BOTH_SIGNS)[:, None]
    with mp.workdps(40):
        want = torch.tensor([[float(exact(entry, number)) for entry in xs] for number in BOTH_SIGNS])
        terms = [float(term) for term in mp.taylor(function, 0, 11)[1::2]]
    assert_close(getattr(pmath, name)(x, k), want, 1e-14)
    for number, row in zip(BOTH_SIGNS, want, strict=True):
        assert_close(getattr(pmath, name)(x, number), row, 1e-14)
    assert torch.autograd.gradcheck(
        getattr(pmath, name), (x.clone().requires_grad_(), k.clone().requires_grad_())
    )
    for order in range(-1, 6):
        polynomial = sum(terms[i] * k**i * x ** (2 * i + 1) for i in range(order % 6 + 1))
        assert_close(getattr(pmath, name + "_zero_taylor")(x, k, order), polynomial, 1e-14)


def test_the_helpers_at_the_ends_of_their_domains():
    x = torch.tensor([-1.0, 0.0, 0.5, 1.0], requires_grad=True)
    for result in (pmath.artanh(x), pmath.artan_k(x, -1.0), pmath.arsin_k(x, 1.0), lmath.arcosh(x + 1)):
        assert result.isfinite().all() and torch.autograd.grad(result.sum(), x)[0].isfinite().all()
    assert_close(pmath.tanh(pmath.artanh(x)), x)
    assert_close(pmath.arsinh(x).sinh(), x)
    assert_close(lmath.arcosh(x + 2), torch.acosh(x + 2))
    assert torch.autograd.grad(pmath.abs_zero_grad(x).sum(), x)[0].tolist() == [-1, 1, 1, 1]
    assert pmath.clamp_abs(x, 0.5).tolist() == [-1.5, 0.5, 1, 1.5]
    assert pmath.drop_dims(torch.ones(1, 1, 2, 1), pmath.list_range(2)).shape == (2, 1)
    scale = pmath.mobiusify(torch.mul)
    assert_close(scale(x / 2, 3, k=-0.5), pmath.mobius_scalar_mul(3, x / 2, k=-0.5))


def test_lorentz_against_its_plain_formulas():
    k, d, r = torch.tensor(POSITIVE)[:, None], torch.tensor([[0.6, 0.8]]), torch.tensor([[1.5]])
    x = lmath.project_polar(torch.cat([2 * d, r], -1), k=k)
    assert_close(x, k.sqrt() * torch.cat([(r / k.sqrt()).cosh(), (r / k.sqrt()).sinh() * d], -1))
    assert_close(lmath.inner(x, x, keepdim=True), -k)
    assert_close(lmath.norm(lmath.logmap0back(x, k=k)), torch.full((4,), 1.5))
    ball = lmath.lorentz_to_poincare(x, k)
    assert_close(ball, x[:, 1:] / (x[:, :1] + k.sqrt()))
    assert_close(lmath.poincare_to_lorentz(ball.T, k.T, 0), x.T)
    assert lmath.poincare_to_lorentz(d, 1.0)[0, 0] == pytest.approx(2e6, rel=1e-5)


def test_they_compile_whole_and_are_attributes():
    def model(x, k):
        x = pmath.project(x, k=k)
        return pmath.dist0(x.T, k=k.T, dim=0) + lmath.dist0(x, k=2.0) + pmath.tan_k(x, k).sum(-1)

    x, k = torch.randn(4, 3) / 3, torch.tensor(BOTH_SIGNS)[:, None]
    whole = torch.__version__ >= "2.13"  # torch 2.11 cannot trace the copy of a module
    assert_close(torch.compile(model, fullgraph=whole, backend="eager")(x, k), model(x, k))
    assert rt.manifolds.stereographic.math is pmath and rt.manifolds.lorentz.math is lmath
