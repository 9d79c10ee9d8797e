"""Entailment cones."""

import math
from functools import partial

import mpmath
import pytest
import torch
from torch.func import functional_call
from torch.nn import functional

import riemtorch as rt
from riemtorch.nn import EntailmentCones
from tests.support.catalogue import assert_close, each
from tests.support.layer_training import gradients

C = 0.7
both_models = each("make", {"ball": partial(rt.PoincareBall, C), "lorentz": partial(rt.Lorentz, 1 / C)})


def at(manifold, vectors, dtype=torch.float32):
    """The points in these directions, whose distances from the origin are the lengths over √c."""
    lorentz = rt.Lorentz(1 / C)
    points = lorentz.expmap0(functional.pad(vectors.double(), (1, 0)) / C**0.5)
    return (points if isinstance(manifold, rt.Lorentz) else lorentz.to_poincare(points)).to(dtype)


def by_ganea(c, x, y):
    """The sine of the half aperture and the cosine of the angle. The paper has them for the unit ball."""
    x, y = (mpmath.matrix(point.tolist()) * mpmath.sqrt(c) for point in (x, y))
    xy, xx, yy = mpmath.fdot(x, y), mpmath.fdot(x, x), mpmath.fdot(y, y)
    below = mpmath.sqrt(xx) * mpmath.norm(x - y) * mpmath.sqrt(1 + xx * yy - 2 * xy)
    return 0.1 * (1 - xx) / mpmath.sqrt(xx), (xy * (1 + xx) - xx * (1 + yy)) / below


def by_desai(k, x, y):
    c, x, y = 1 / mpmath.mpf(k), mpmath.matrix(x[1:].tolist()), mpmath.matrix(y[1:].tolist())
    x_time, y_time = (mpmath.sqrt(k + mpmath.fdot(point, point)) for point in (x, y))
    product = c * (mpmath.fdot(x, y) - x_time * y_time)
    cosine = (y_time + x_time * product) / (mpmath.norm(x) * mpmath.sqrt(product**2 - 1))
    return 0.2 / (mpmath.sqrt(c) * mpmath.norm(x)), cosine


@both_models
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("radius", [1e-6, 0.1, 0.3, 2, 6, 10])
def test_apertures_and_angles_match_mpmath(make, dtype, radius):
    """Rounding a point moves it by eps·cosh(radius), so that is the unit of error."""
    manifold, outward = make(), functional.normalize(torch.randn(12, 5, dtype=torch.float64))
    cones, noise = EntailmentCones(manifold), torch.randn_like(outward) * min(radius, 1)
    turn = noise / math.cosh(radius)
    neighbors = [radius * outward + turn * size for size in (0.01, 1)]
    near_the_axis = [(radius + shift) * (outward + turn * 1e-3) for shift in (1, -radius / 2, -2 * radius)]
    x = at(manifold, radius * outward, dtype)
    y = at(manifold, torch.stack([*neighbors, *near_the_axis, noise]), dtype)
    paper = partial(by_desai, 1 / C) if isinstance(manifold, rt.Lorentz) else partial(by_ganea, C)
    with mpmath.workdps(80):
        exact = [[paper(a, b) for a, b in zip(x, row, strict=True)] for row in y]
        apertures = [float(mpmath.asin(min(sine, 1))) for sine, _ in exact[0]]
        angles = [[float(mpmath.acos(cosine).real) for _, cosine in row] for row in exact]
    apertures, angles = torch.tensor(apertures, dtype=dtype), torch.tensor(angles, dtype=dtype)
    unit = torch.finfo(dtype).eps * math.cosh(radius)
    torch.testing.assert_close(cones.half_aperture(x), apertures, rtol=8 * unit, atol=0)
    torch.testing.assert_close(cones.exterior_angle(x, y), angles, rtol=0, atol=8 * unit)
    torch.testing.assert_close(cones.energy(x, y), (angles - apertures).relu(), rtol=0, atol=16 * unit)


def test_the_models_agree_and_the_angle_is_that_between_geodesics(in_float64):
    lorentz, ball = rt.Lorentz(1 / C), rt.PoincareBall(C)
    x, y = at(lorentz, torch.randn(7, 1, 4), torch.float64), at(lorentz, torch.randn(9, 4), torch.float64)
    u, v = lorentz.to_poincare(x), lorentz.to_poincare(y)
    first, second = (EntailmentCones(manifold, 0.3) for manifold in (lorentz, ball))
    assert_close(first.half_aperture(x), second.half_aperture(u))
    assert_close(first.exterior_angle(x, y), second.exterior_angle(u, v))
    assert_close(first.exterior_angle(x, y).cos(), functional.cosine_similarity(u, ball.logmap(u, v), dim=-1))


@both_models
def test_entailment_is_transitive(make, in_float64):
    cones = EntailmentCones(make())
    vectors = torch.rand(300, 2) * torch.tensor([3, 0.4]) + torch.tensor([0.25, 0])
    points = at(cones.manifold, vectors, torch.float64)
    entails = cones.energy(points[:, None], points) == 0
    assert 0.02 < entails.double().mean() < 0.5
    assert torch.equal(entails.double() @ entails.double() > 0, entails)


@both_models
def test_the_loss_of_positive_and_negative_pairs(make):
    cones = EntailmentCones(make(), 0.5, margin=2, reduction="none")
    x, y = at(cones.manifold, torch.randn(30, 1, 2)), at(cones.manifold, 2 * torch.randn(8, 2))
    entails, energy = torch.rand(30, 8) < 0.5, cones.energy(x, y)
    expected = entails * energy + ~entails * (2 - energy).clamp_min(0)
    assert torch.equal(cones(x, y), energy) and torch.equal(cones(x, y, entails), expected)
    for reduction in ("mean", "sum"):
        reduced = EntailmentCones(make(), 0.5, margin=2, reduction=reduction)
        assert_close(reduced(x, y, entails), getattr(expected, reduction)(), 1e-6)


@both_models
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_values_and_gradients_where_the_formulas_are_singular(make, dtype):
    cones = EntailmentCones(make(learnable=True), reduction="none")
    cases = [  # x and y on one line, and the angle
        (1, 2, 0),
        (2, 1, math.pi),
        (1, -1, math.pi),
        (1, 0, math.pi),
        (1, 1, 0),
        (0, 0, 0),
        (0, -1, 0),
        (1e-22, 1, 0),
        (0.05, 1, 0),
        (math.asinh(0.2), 1, 0),
        (4, 5, 0),
        (9, 9, 0),
    ]
    *places, angles = torch.tensor(cases).T
    x, y = (at(cones.manifold, functional.pad(t[:, None], (0, 2)), dtype).requires_grad_() for t in places)
    assert_close(cones.exterior_angle(x, y), angles.to(dtype), 1e-6)
    assert_close(cones.half_aperture(x)[5:9], torch.full((4,), math.pi / 2, dtype=dtype))
    for function in (cones, cones.exterior_angle, lambda x, _: cones.half_aperture(x)):
        assert all(value.isfinite().all() for value in gradients(function, cones, x, y))


@both_models
def test_float32_gradients_are_finite_on_any_axis_at_any_radius(make):
    cones = EntailmentCones(make(learnable=True))
    radii = torch.cat([torch.logspace(-25, 1, 27), torch.tensor([0.0, 13, 30])])
    line = torch.cat([radii, -radii])[:, None] * functional.normalize(torch.randn(5), dim=0)
    points = cones.manifold.projx(at(cones.manifold, line)).detach().requires_grad_()
    found = gradients(lambda p: cones.energy(p[:, None], p), cones, points)
    assert all(value.isfinite().all() for value in found)


@both_models
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_gradcheck_with_the_curvature(make, in_float64):
    cones = EntailmentCones(make(learnable=True), margin=3, reduction="none")
    x = at(cones.manifold, torch.tensor([[1, 0, 0], [0.02, 0.05, 0.01], [-0.5, 1, 1]]), torch.float64)
    y = at(cones.manifold, torch.tensor([[[0, 1, 0]], [[2, 0.5, -1]]]), torch.float64)
    ((name, curvature),) = cones.named_parameters()
    leaves = [value.detach().clone().requires_grad_() for value in (x, y, curvature)]

    def call(x, y, curvature):
        return functional_call(cones, {name: curvature}, (x, y, torch.tensor([True, True, False])))

    assert torch.autograd.gradcheck(call, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, leaves, fast_mode=True)


@both_models
def test_half_precision_rounds_only_the_result(make):
    cones = EntailmentCones(make())
    x, y = at(cones.manifold, torch.randn(2, 50, 4), torch.bfloat16)
    wide = cones.energy(x.float(), y.float())
    assert torch.equal(cones.energy(x, y), wide.bfloat16())
    with torch.autocast("cpu"):
        assert torch.equal(cones.energy(x, y), wide) and torch.equal(cones.energy(x.float(), y), wide)


@both_models
def test_cones_compile_to_one_graph(make):
    torch.compiler.reset()
    cones = EntailmentCones(make(learnable=True), margin=3)
    x, y = (at(cones.manifold, torch.randn(6, 4)).requires_grad_() for _ in range(2))
    arguments = x, y, torch.arange(6) < 4
    compiled = torch.compile(cones, fullgraph=True, backend="aot_eager")
    assert_close(gradients(compiled, cones, *arguments), gradients(cones, cones, *arguments), 1e-5)


def test_a_vector_outside_the_ball_gives_nan():
    cones, points = (
        EntailmentCones(rt.PoincareBall()),
        torch.tensor([[0, 0], [0.5, 0], [2, 0], [math.nan, 0]]),
    )
    is_bad = torch.tensor([False, False, True, True])
    assert torch.equal(cones.half_aperture(points).isnan(), is_bad)
    assert torch.equal(cones.energy(points[:, None], points).isnan(), is_bad[:, None] | is_bad)


CONES, POINT = EntailmentCones(rt.Lorentz()), torch.ones(3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: EntailmentCones(rt.Sphere()), TypeError, "PoincareBall or Lorentz"),
        (lambda: EntailmentCones(rt.Lorentz(), 0), ValueError, "min_radius must be a positive"),
        (lambda: EntailmentCones(rt.Lorentz(), margin=math.nan), ValueError, "margin must be a positive"),
        (lambda: EntailmentCones(rt.Lorentz(), reduction="max"), ValueError, "reduction must be"),
        (lambda: CONES(POINT, POINT.long()), TypeError, "floating-point tensor; got torch.int64"),
        (lambda: CONES(POINT, torch.ones(2)), ValueError, "one size; got 3 and 2"),
        (lambda: CONES.half_aperture(torch.ones(1)), ValueError, "time coordinate"),
        (lambda: CONES(POINT, POINT, torch.ones(())), TypeError, "dtype bool"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_labels_may_not_multiply_the_pairs():
    cones, (x, y) = EntailmentCones(ball := rt.PoincareBall()), ball.random(2, 4, 3)
    labels = torch.tensor([True, False, True, True])
    assert cones(x, y, labels[:1]) == cones(x, y)
    with pytest.raises(ValueError, match=r"pairs' shape \(4,\); got \(4, 1\)"):
        cones(x, y, labels[:, None])
