"""The Triton kernels of a step against the stacked path, on each device that runs them."""

import math
from functools import partial

import pytest
import torch
from torch import nn

import riemtorch as rt
from tests.support.catalogue import (
    WEIGHTS,
    Operations,
    Space,
    assert_close,
    at_radius_8,
    each,
    sparse_rows,
    state_tensors,
    step_with,
    twin,
    weight_space,
)

SGD, ADAM = rt.optim.RiemannianSGD, rt.optim.RiemannianAdam
DECOUPLED = {"weight_decay": 0.3, "decoupled_weight_decay": True}
RULES = {
    "sgd": partial(SGD, lr=0.01, **DECOUPLED),
    "dampened": partial(SGD, lr=0.01, momentum=0.8, dampening=0.3, weight_decay=0.1),
    "nesterov": partial(SGD, lr=0.01, momentum=0.9, nesterov=True, maximize=True, stabilize=2),
    "adam": partial(ADAM, lr=0.1, weight_decay=0.1),
    "amsgrad": partial(ADAM, lr=0.1, betas=(0.5, 0.6), eps=1e-3, amsgrad=True, **DECOUPLED),
    "capturable": partial(ADAM, lr=0.1, capturable=True, **DECOUPLED),
    "capturable-sgd": partial(SGD, lr=0.01, momentum=0.8, dampening=0.3, capturable=True),
    "no-memory": partial(ADAM, lr=0.1, betas=(0.0, 0.0), capturable=True),
}
ROWS = {
    "flat": rt.Euclidean(1),
    "sphere": rt.Sphere(),
    "ball": rt.PoincareBall(0.7),
    "lorentz": rt.Lorentz(1.5),
}
MATRICES = {
    "euclidean": Space(rt.EuclideanStiefel(), (7, 3)),
    "canonical": Space(rt.CanonicalStiefel(), (7, 3)),
    "wide": weight_space(rt.CanonicalStiefel(), 2, 3, 2),
}
SPACES = {name: Space(manifold, (4,)) for name, manifold in ROWS.items()} | MATRICES
quietly = pytest.mark.filterwarnings("ignore:.*points skipped")


def parameter(space, *batch, dtype=torch.float64):
    return rt.ManifoldParameter(space.random(*batch, dtype=dtype).contiguous(), space.manifold)


def trained(make, param, gradients, fused):
    copy = twin(param)
    optimizer = make([copy], fused=fused)
    if fused:  # so that the CPU's kernels cannot stand in
        optimizer.backends = optimizer.backends[1], optimizer.backends[-1]
    for gradient in gradients:
        step_with(optimizer, [copy], [gradient])
    return {"point": copy.detach(), "skips": optimizer.skipped_steps(copy)} | state_tensors(optimizer, copy)


def both(make, param, gradients):
    return [trained(make, param, gradients, fused) for fused in (True, False)]


def gradients_for(param):
    """Dense ones and, for rows, sparse ones with duplicates."""
    dense = [torch.randn_like(param), torch.randn_like(param) / 10]
    if param.manifold.ndim > 1:
        return dense
    scattered = sparse_rows(torch.randint(len(param), (len(param),)), torch.randn_like(param), param.shape)
    return [dense[0], scattered, dense[1]]


@each("space", SPACES)
@each("make", RULES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_option(space, make, dtype):
    param = parameter(space, *((2,) if space.manifold.ndim > 1 else (19, 2)), dtype=dtype)
    param.data[0] = space.manifold.origin(space.point, dtype=dtype)
    assert_close(*both(make, param, gradients_for(param)), 300 * torch.finfo(dtype).eps)


@each("space", WEIGHTS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_radii_axes_and_blocks(space, dtype):
    param = parameter(space, 2, dtype=dtype)
    steps = [torch.randn_like(param) for _ in range(2)]
    # From a rounded point the two paths differ by its defect.
    tolerance = 1e-12 if dtype is torch.float64 else 4 * torch.finfo(dtype).eps
    assert_close(*both(RULES["amsgrad"], param, steps), tolerance)


def test_fixed_norms_of_any_size_and_zero():
    start = torch.randn(4, 5) * torch.tensor([[0.0], [1e-2], [1.0], [1e6]])
    param = rt.ManifoldParameter(start, rt.FixedNorm())
    fused, reference = both(RULES["dampened"], param, gradients_for(param))
    assert fused["skips"] == 0
    torch.testing.assert_close(fused["point"], reference["point"], rtol=1e-3, atol=1e-6)
    torch.testing.assert_close(fused["point"].norm(dim=1), start.norm(dim=1), rtol=1e-5, atol=0)


@each("manifold", ROWS)
@pytest.mark.parametrize(
    "shape", [(1, 2), (131, 9), (67, 17), (9, 65), (5, 130), (2, 1025), (2, 2048)], ids=str
)
def test_widths_around_a_tile_and_many_programs(manifold, shape):
    param = parameter(Space(manifold, shape[1:]), shape[0])
    assert_close(*both(RULES["adam"], param, gradients_for(param)), 1e-11)


@pytest.mark.parametrize(
    "shape", [(2, 1), (5, 5), (33, 16), (17, 40), (128, 32), (32, 128), (70, 33)], ids=str
)
@pytest.mark.parametrize("canonical", [False, True])
def test_matrices_around_a_band(shape, canonical):
    param = parameter(weight_space(rt.Stiefel(canonical), *shape), dtype=torch.float32)
    fused, reference = both(RULES["adam"], param, gradients_for(param))
    param.manifold.assert_check_point_on_manifold(fused["point"])
    assert_close(fused, reference, 300 * torch.finfo(torch.float32).eps)


@each("space", SPACES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_keeps_master_points(space, dtype):
    param = parameter(space, 3, dtype=torch.float32)
    param.data = space.manifold.cast(param.data, dtype).contiguous()
    steps = [0.01 * gradient for gradient in gradients_for(param)]
    copies, optimizers = [twin(param)], []
    optimizers.append(RULES["adam"](copies, fused=False))
    step_with(
        optimizers[0], copies, steps[:1]
    )  # from a rounded point the two paths differ by its squared defect
    copies.append(twin(copies[0]))
    optimizers.append(RULES["adam"](copies[1:]))
    optimizers[1].load_state_dict(optimizers[0].state_dict())
    optimizers[1].param_groups[0]["fused"] = True
    for optimizer, copy in zip(optimizers, copies, strict=True):
        for gradient in steps:
            step_with(optimizer, [copy], [gradient])
    reference, fused = (state_tensors(*pair) for pair in zip(optimizers, copies, strict=True))
    assert_close(fused, reference, 300 * torch.finfo(torch.float32).eps)
    assert torch.equal(copies[1], space.manifold.cast(fused["master"], dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_small_steps_add_up_in_half_precision_unless_the_user_sets_the_value(dtype):
    param = nn.Parameter(torch.ones(3, dtype=dtype))
    optimizer = SGD([param], lr=2**-14, fused=True)
    for step in range(4):
        if step == 1:
            param.data[0] = 5.0
        step_with(optimizer, [param], [torch.ones_like(param)])
    assert optimizer.state[param]["master"].tolist() == [5 - 3 * 2**-14, 1 - 2**-12, 1 - 2**-12]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_points_stay_inside_the_ball(dtype):
    ball = rt.PoincareBall(0.7)
    param = rt.ManifoldParameter(ball.cast(ball.random(60, 5).detach(), dtype), ball)
    fused, reference = both(partial(SGD, lr=100.0), param, [torch.randn_like(param) for _ in range(2)])
    assert ball.dist0(fused["point"].double()).isfinite().all()
    assert torch.equal(fused["point"], ball.cast(fused["master"], dtype))
    assert_close(fused["master"], reference["master"], 1e-5)


@each("manifold", {"ball": rt.PoincareBall(), "lorentz": rt.Lorentz()})
def test_float32_far_from_the_origin(manifold):
    """At radius 8 a coordinate's rounding is a distance of 1e-4; the kernel stays within a few of those."""
    param, wide, gradients = at_radius_8(manifold)
    narrow = trained(RULES["amsgrad"], param, gradients, True)
    exact = trained(RULES["amsgrad"], wide, [gradient.double() for gradient in gradients], False)
    assert manifold.dist(narrow["point"].double(), exact["point"]).max() < 2e-3


@pytest.mark.parametrize(
    ("name", "lr"),
    [("sphere", 1e28), ("ball", 10.0), ("ball", 1e28), ("lorentz", 0.5), ("euclidean", 1.0), ("wide", 1e12)],
)
def test_long_steps(name, lr):
    param = parameter(SPACES[name], 4, dtype=torch.float32)
    fused, reference = both(partial(SGD, lr=lr), param, [torch.randn_like(param)])
    param.manifold.assert_check_point_on_manifold(fused["point"])
    assert_close(fused, reference, 1e-4)


@quietly
@each("space", SPACES)
@pytest.mark.parametrize("value", [math.nan, -math.inf, 1e30])
def test_a_faulty_point_keeps_its_value_and_state(space, value):
    param = parameter(space, 3, dtype=torch.float32)
    gradients = [torch.randn_like(param) for _ in range(2)]
    gradients[1][1].view(-1)[-1] = value
    before = trained(RULES["amsgrad"], param, gradients[:1], True)
    fused, reference = both(RULES["amsgrad"], param, gradients)
    assert fused["skips"] == 1
    assert all(
        torch.equal(fused[name][1].flatten()[-1], before[name][1].flatten()[-1])
        for name in fused.keys() - {"skips"}
    )
    assert_close(fused, reference, 1e-5)


@quietly
def test_a_step_counts_once_however_many_programs_skip():
    params = [parameter(SPACES["lorentz"], 150) for _ in range(3)]
    optimizer = SGD(params, lr=1e3, fused=True)
    before = [param.detach().clone() for param in params]
    for _ in range(2):
        step_with(optimizer, params, [torch.ones_like(params[0]), torch.zeros_like(params[1]), None])
    assert list(map(optimizer.skipped_steps, params)) == [2, 0, 0]
    assert torch.equal(params[0], before[0])


@quietly
@pytest.mark.parametrize("nonfinite", [None, "skip"])
def test_plain_parameters_follow_torch_unless_asked(nonfinite):
    ours, theirs = (nn.Parameter(torch.tensor([1.0, 2.0, -math.inf])) for _ in range(2))
    gradient = torch.tensor([1.0, math.nan, 0.0])
    step_with(ADAM([ours], fused=True, nonfinite=nonfinite), [ours], [gradient])
    step_with(torch.optim.Adam([theirs]), [theirs], [gradient.nan_to_num() if nonfinite else gradient])
    torch.testing.assert_close(ours, theirs, equal_nan=True)


@quietly
def test_float16_does_not_overflow():
    manifold = rt.Lorentz()
    points = manifold.projx(torch.tensor([[0.0, 6e4, 0.0], [0.0, 1.0, 0.0]])).half()
    gradient = torch.tensor([[0.0, -1.0, 0.0]] * 2).half()
    fused, reference = both(partial(ADAM, lr=1.0), rt.ManifoldParameter(points, manifold), [gradient])
    assert (fused["point"] == points).all(1).tolist() == [True, False]
    assert_close(fused["point"], reference["point"], 1e-3)


def test_a_warning_arrives_some_steps_later(device):
    param = parameter(SPACES["sphere"], 2)
    optimizer = SGD([param], fused=True)
    with pytest.warns(RuntimeWarning, match="points skipped at 1 of"):
        for step in range(18):
            step_with(optimizer, [param], [torch.full_like(param, math.nan if step == 0 else 1.0)])
            torch.get_device_module(device).synchronize()


@each("manifold", ROWS)
def test_duplicates_across_programs_and_rows_left_alone(manifold):
    param = parameter(Space(manifold, (3,)), 9)
    rows = torch.tensor([7, 2, *[4] * 70, 2, 0])
    gradients = [
        sparse_rows(rows[:count], torch.randn(count, 3).double(), param.shape) for count in (74, 0, 1)
    ]
    fused, reference = both(RULES["adam"], param, gradients)
    assert (fused["point"] != param).any(1).nonzero().flatten().tolist() == [0, 2, 4, 7]
    assert_close(fused, reference)


@quietly
def test_an_index_out_of_range_writes_nowhere(monkeypatch):
    """On a device no error can be raised without waiting."""
    monkeypatch.setattr("riemtorch.optim.engine.Task.check_indices", lambda *_: None)
    memory = SPACES["sphere"].random(6)
    before, param = memory.clone(), rt.ManifoldParameter(memory[1:5], rt.Sphere())
    optimizer = SGD([param], fused=True)
    step_with(optimizer, [param], [sparse_rows([-1, 1, 4], torch.ones(3, 4).double(), param.shape)])
    assert (memory != before).any(1).nonzero().flatten().tolist() == [2]
    assert optimizer.skipped_steps(param) == 1


@each("space", SPACES)
def test_nothing_is_written_beside_the_parameter(space):
    memory = space.random(5, dtype=torch.float32).contiguous()
    before, param = memory.clone(), rt.ManifoldParameter(memory[1:-1], space.manifold)
    step_with(ADAM([param], fused=True), [param], [torch.randn_like(param)])
    assert (memory != before).flatten(1).any(1).tolist() == [False, True, True, True, False]


@pytest.mark.parametrize("capturable", [False, True])
def test_many_parameters_share_a_launch_with_no_copy_and_no_wait(launches, capturable):
    params = [parameter(SPACES[name], count) for name in ("canonical", "lorentz") for count in (1, 2, 1)]
    params += [nn.Parameter(torch.randn(shape, dtype=torch.float64)) for shape in [(), (1030,), (3, 2)]]
    params += [nn.Parameter(torch.randn(5, dtype=torch.complex128))]
    others = [twin(param) for param in params]
    fused, reference = ADAM(params, lr=0.1, capturable=capturable), ADAM(others, lr=0.1, fused=False)
    for _ in range(2):  # the gradients are new tensors each time
        step_with(fused, params, gradients := [torch.randn_like(param) for param in params])
        step_with(reference, others, gradients)
    assert_close(params, others)
    assert launches == [(4,), (3,), (5,)] * 2
    with Operations() as operations:
        fused.step()
    interpreters = {"empty", "new_empty", "set_", "copy_"} if params[0].is_cpu else set()
    assert [name for name in operations.names if name not in interpreters] == [
        "_foreach_add_"
    ] * 3 * capturable


def test_capturable_parameters_at_different_counts_follow_the_rate_on_the_device():
    params = [parameter(SPACES["ball"], 3) for _ in range(2)]
    others = [twin(param) for param in params]
    optimizers = ADAM(params, lr=0.1, capturable=True, fused=True), ADAM(others, lr=0.1, fused=False)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers]
    for absent in (0, None, None):
        gradients = [None if i == absent else torch.randn_like(param) for i, param in enumerate(params)]
        for optimizer, own, schedule in zip(optimizers, (params, others), schedules, strict=True):
            step_with(optimizer, own, gradients)
            schedule.step()
    assert_close(params, others)


@pytest.mark.parametrize("shape", [(2, 4097), (2, 130, 65), (2, 4096, 32)], ids=str)
def test_larger_points_are_left_to_the_stacked_path(launches, shape):
    manifold = rt.Sphere() if len(shape) == 2 else rt.Stiefel()
    param = parameter(Space(manifold, shape[1:]), 2, dtype=torch.float32)
    with pytest.raises(ValueError, match="no Triton kernel for points of this size"):
        trained(ADAM, param, [torch.ones_like(param)], True)
    step_with(ADAM([param]), [param], [torch.randn_like(param)])
    assert not launches
