"""The kernels for matrices, trust ratios and distances, against the torch path."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import riemtorch as rt
from tests.support.catalogue import (
    WEIGHTS,
    Space,
    assert_close,
    each,
    every_combination,
    step_with,
    twin,
    weight_space,
)
from tests.support.kernel_steps import RULES, both

EUCLIDEAN, CANONICAL, SPD = rt.EuclideanStiefel(), rt.CanonicalStiefel(), rt.SymmetricPositiveDefinite()
COUPLED = RULES | {name: partial(RULES[name], decoupled_weight_decay=False) for name in ("sgd", "amsgrad")}


def gradients(param, scale=1.0):
    return [scale * torch.randn_like(param) for _ in range(3)]


@each("space", {"stiefel": Space(CANONICAL, (7, 3)), "spd": Space(SPD, (3, 3))})
@each("make", COUPLED)
def test_every_rule(space, make):
    param = space.parameter(5)
    assert_close(*both(make, param, gradients(param)), 1e-12)


@each("space", WEIGHTS)
@each("make", {name: COUPLED[name] for name in ("sgd", "amsgrad")})
def test_radii_axes_and_blocks(space, make):
    param = space.parameter(2)
    assert_close(*both(make, param, gradients(param)), 1e-12)


def test_a_kernel_sees_a_change_to_a_weight_that_it_copies():
    space = WEIGHTS["heads"]
    param = space.parameter()
    optimizer = rt.optim.RiemannianAdam([param], lr=0.0, fused=True)
    for _ in range(2):
        param.data.copy_(start := space.random())
        step_with(optimizer, [param], gradients(param)[:1])
        assert_close(param.detach(), start)


def test_a_large_matrix_keeps_its_norm_under_a_radial_gradient():
    param = rt.ManifoldParameter(torch.randn(512, 1024), rt.FixedNorm(2))
    optimizer, start = rt.optim.RiemannianAdam([param], lr=10.0, fused=True), param.detach().double().norm()
    for _ in range(30):
        step_with(optimizer, [param], [torch.randn_like(param) + 3 * param.detach()])
    assert abs(param.detach().double().norm() / start - 1) < 2e-7


def test_fixed_norms_of_any_size_and_zero():
    start = torch.randn(4, 5, dtype=torch.float64) * torch.tensor([[0.0], [1e-3], [1.0], [1e6]])
    param = rt.ManifoldParameter(start, rt.FixedNorm())
    fused, reference = both(COUPLED["amsgrad"], param, gradients(param))
    assert_close(fused, reference, 1e-9)
    torch.testing.assert_close(fused["point"].norm(dim=1), start.norm(dim=1), rtol=1e-11, atol=0)


@pytest.mark.parametrize(
    "space",
    [
        *(
            Space(EUCLIDEAN, shape)
            for shape in [(1, 1), (9, 1), (5, 5), (33, 16), (40, 17), (300, 33), (140, 131)]
        ),
        *(Space(SPD, (size, size)) for size in (1, 8, 17, 35)),
        weight_space(CANONICAL, 20, 2, 3),
        weight_space(EUCLIDEAN, 17, 35),
    ],
    ids=lambda space: f"{space.manifold.name}{space.point}",
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sizes_around_a_register_and_a_block(space, dtype):
    param = space.parameter(3, dtype=dtype)
    make = partial(rt.optim.RiemannianAdam, lr=0.1)
    fused, reference = both(make, param, gradients(param))
    space.manifold.assert_check_point_on_manifold(fused["point"])
    assert_close(fused, reference, 300 * torch.finfo(dtype).eps)


@each("space", {"stiefel": Space(EUCLIDEAN, (12, 4)), "spd": Space(SPD, (4, 4))})
@pytest.mark.parametrize("lr", [2.0, 1e3, 1e12])
def test_long_steps_stay_on_the_manifold(space, lr):
    param = space.parameter(20, dtype=torch.float32)
    fused, reference = both(partial(rt.optim.RiemannianAdam, lr=lr), param, gradients(param)[:1])
    space.manifold.assert_check_point_on_manifold(fused["point"])
    assert_close(fused["point"], reference["point"], 1e-4)


@each("space", {"stiefel": Space(EUCLIDEAN, (5, 3)), "spd": Space(SPD, (3, 3))})
def test_a_nan_holds_back_its_matrix_and_nothing_is_written_beside_the_parameter(space):
    memory = space.random(6, dtype=torch.float32).contiguous()
    before, param = memory.clone(), rt.ManifoldParameter(memory[1:5], space.manifold)
    gradient = torch.randn_like(param)
    gradient[1, 0, 0] = torch.nan
    with pytest.warns(RuntimeWarning, match="skipped"):
        step_with(rt.optim.RiemannianAdam([param], fused=True), [param], [gradient])
    assert (memory == before).flatten(1).all(1).tolist() == [True, False, True, False, False, True]


def test_one_call_steps_parameters_of_every_kind():
    spaces = [
        Space(EUCLIDEAN, (5, 3)),
        Space(SPD, (2, 2)),
        Space(rt.Sphere(), (4,)),
        Space(rt.Euclidean(), (9,)),
    ]
    params = [space.parameter(count) for count in (1, 700, 3) for space in spaces]
    others = [twin(param) for param in params]
    fused, reference = (
        rt.optim.RiemannianAdam(params, fused=True),
        rt.optim.RiemannianAdam(others, fused=False),
    )
    for _ in range(3):
        step_with(fused, params, step := [torch.randn_like(param) for param in params])
        step_with(reference, others, step)
    assert [len(plan.updates) for plan in fused._plans.values()] == [1]
    assert_close(params, others)


def test_what_the_matrix_kernels_lack_is_left_to_torch():
    param = Space(SPD, (3, 3)).parameter(4)
    for options, gradient, reason in (
        ({"weight_decay": 0.1, "decoupled_weight_decay": True}, torch.randn_like(param), "matrix logarithm"),
        ({}, torch.randn_like(param).to_sparse(1), "no sparse gradient"),
    ):
        step_with(rt.optim.RiemannianAdam([param], **options), [param], [gradient])
        with pytest.raises(ValueError, match=reason):
            step_with(rt.optim.RiemannianAdam([param], fused=True, **options), [param], [gradient])


@every_combination(
    bias_correction=[True, False], decoupled_weight_decay=[True, False], maximize=[False, True]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_the_trust_ratio_kernel(options, dtype):
    param = nn.Parameter(torch.randn(1001, dtype=dtype))
    make = partial(rt.optim.LAMB, lr=0.1, weight_decay=0.1, rescale_grad=0.5, clip_gradient=0.4, **options)
    assert_close(*both(make, param, gradients(param)), 30 * torch.finfo(dtype).eps)


def distance_and_gradients(manifold, x, y):
    x, y = x.clone().requires_grad_(), y.clone().requires_grad_()
    distances = manifold.dist(x, y)
    return distances, *torch.autograd.grad(distances, (x, y), torch.linspace(1, 2, len(x), dtype=x.dtype))


@pytest.mark.parametrize(("radius", "apart"), [(1, 1), (1, 1e-4), (1, 0), (8, 1e-2), (8, 4), (25, 1)])
@pytest.mark.parametrize("size", [3, 19])
def test_many_lorentz_distances_against_float64(radius, apart, size):
    space = Space(rt.Lorentz(2.0), (size,))
    origin = space.manifold.origin(12_000, size, dtype=torch.float64).detach()
    x = space.manifold.retr(origin, space.tangent(origin, radius))
    # So far out, float32 can hold only points on an axis.
    x = space.manifold.projx(x[:, :1] * (torch.arange(size) == 1)) if radius > 20 else x
    step = space.manifold.logmap0back(x) / radius if radius > 20 else space.tangent(x, apart)
    x, y = x.float(), (space.manifold.retr(x, step) if apart else x).float()
    found, exact = (
        distance_and_gradients(space.manifold, x.to(kind), y.to(kind))
        for kind in (torch.float32, torch.float64)
    )
    assert (type(found[0].grad_fn.next_functions[0][0]).__name__, found[0].dtype) == (
        "_DistanceBackward",
        torch.float32,
    )
    torch.testing.assert_close(found[0].double(), exact[0], rtol=5e-7, atol=0)
    for gradient, expected in zip(found[1:], exact[1:], strict=True):
        assert ((gradient - expected).norm(dim=1) <= 2e-6 * expected.norm(dim=1)).all()


def test_many_lorentz_distances_take_batched_and_dual_cotangents():
    manifold = rt.Lorentz()
    x, y = manifold.random(4000, 10).detach().requires_grad_(), manifold.random(4000, 10).detach()
    distances, weights = manifold.dist(x, y), torch.rand(2, 4000)
    (slope,) = torch.autograd.grad(distances.sum(), x, retain_graph=True)
    (batched,) = torch.autograd.grad(distances, x, weights, retain_graph=True, is_grads_batched=True)
    assert_close(batched, weights[..., None] * slope, 1e-5)
    with forward_ad.dual_level():
        (dual,) = torch.autograd.grad(distances, x, forward_ad.make_dual(*map(torch.clone, weights)))
        assert_close(forward_ad.unpack_dual(dual).tangent, batched[1], 1e-5)


def test_many_lorentz_distances_broadcast_and_have_second_derivatives():
    manifold = rt.Lorentz()
    x, y = manifold.random(40, 1, 5).detach(), manifold.random(40, 200, 5).detach()

    def curvature(x, y):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(manifold.dist(x, y).square().mean(1).sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), x)[0]

    assert_close([value.double() for value in curvature(x, y)], curvature(x.double(), y.double()), 2e-5)
