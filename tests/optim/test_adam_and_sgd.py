"""Adam and SGD against torch.optim, against their equations, and sparse against dense."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import riemtorch as rt
from tests.support.catalogue import (
    SPACES,
    assert_close,
    every_core_space,
    sparse_rows,
    state_tensors,
    step_with,
    twin,
)

both_paths = pytest.mark.parametrize("fused", [None, False])


def combinations(**choices):
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


SGD_OPTIONS = [
    options
    for options in combinations(
        momentum=[0, 0.9],
        dampening=[0, 0.3],
        nesterov=[False, True],
        weight_decay=[0, 0.1],
        maximize=[False, True],
    )
    if not options["nesterov"] or (options["momentum"] and not options["dampening"])
]
ADAM_OPTIONS = combinations(
    betas=[(0.9, 0.999), (0.0, 0.5)],
    eps=[1e-8, 0.1],
    amsgrad=[False, True],
    weight_decay=[0, 0.1],
    decoupled_weight_decay=[False, True],
    maximize=[False, True],
)


def compare_with_torch(ours, theirs, dtype=torch.float64, schedule=None):
    generator = torch.Generator().manual_seed(7)
    shapes = [(), (5,), (3, 4), (3, 4), (2, 2100)]
    starts = [torch.randn(shape, dtype=dtype, generator=generator) for shape in shapes]
    sides = [[nn.Parameter(start.clone()) for start in starts] for _ in range(2)]
    optimizers = [ours(sides[0]), theirs(sides[1])]
    schedules = [schedule(optimizer) for optimizer in optimizers] if schedule else []
    for step in range(8):
        gradients = [torch.randn(shape, dtype=dtype, generator=generator) / (1 + step) for shape in shapes]
        if step in (0, 3):
            gradients[2] = None
        for optimizer, params in zip(optimizers, sides, strict=True):
            step_with(optimizer, params, gradients)
        for each in schedules:
            each.step()
    assert_close(*sides, 100 * torch.finfo(dtype).eps)


@both_paths
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128])
@pytest.mark.parametrize(
    ("ours", "theirs", "choices"),
    [
        (rt.optim.RiemannianSGD, torch.optim.SGD, SGD_OPTIONS),
        (rt.optim.RiemannianAdam, torch.optim.Adam, ADAM_OPTIONS),
    ],
    ids=["sgd", "adam"],
)
def test_plain_parameters_equal_torch(ours, theirs, choices, dtype, fused):
    for options in choices:
        compare_with_torch(
            lambda params, options=options: ours(params, lr=0.01, fused=fused, **options),
            lambda params, options=options: theirs(params, lr=0.01, **options),
            dtype,
        )


SCHEDULES = {
    "one-cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, step_size_up=2),
    "momentum-through-zero": lambda optimizer: lr_scheduler.CyclicLR(
        optimizer, 0.01, 0.1, 2, base_momentum=0.0
    ),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3),
}


@both_paths
@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_schedulers_act_as_in_torch(schedule, fused):
    compare_with_torch(lambda p: rt.optim.RiemannianAdam(p, fused=fused), torch.optim.Adam, schedule=schedule)
    compare_with_torch(
        lambda p: rt.optim.RiemannianSGD(p, dampening=0.5, fused=fused),
        lambda p: torch.optim.SGD(p, dampening=0.5),
        schedule=schedule,
    )


def test_a_tensor_learning_rate_is_read_at_every_step():
    compare_with_torch(
        lambda p: rt.optim.RiemannianAdam(p, lr=torch.tensor(0.1, dtype=torch.float64)),
        lambda p: torch.optim.Adam(p, lr=0.1),
        schedule=lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5),
    )


@both_paths
@every_core_space
def test_adam_follows_its_equations(space, fused):
    manifold = space.manifold
    params = [space.parameter(3), space.parameter(3)]
    optimizer = rt.optim.RiemannianAdam(
        params, 0.05, (0.8, 0.9), 1e-3, weight_decay=0.1, amsgrad=True, fused=fused
    )
    x, mean, square, peak = torch.stack(params).detach(), 0, 0, torch.zeros(())
    for t in range(1, 6):
        egrad = torch.randn_like(x) / t**2
        step_with(optimizer, params, egrad)
        g = manifold.egrad2rgrad(x, egrad + 0.1 * x)
        mean, square = 0.8 * mean + 0.2 * g, 0.9 * square + 0.1 * manifold.component_inner(x, g)
        peak = torch.maximum(peak, square)
        x, mean = manifold.retr_transp(
            x, -0.05 * mean / (1 - 0.8**t) / ((peak / (1 - 0.9**t)).sqrt() + 1e-3), mean
        )
    assert_close(torch.stack(params), x)
    assert_close(optimizer.state[params[1]]["exp_avg"], mean[1])
    assert_close(optimizer.state[params[1]]["max_exp_avg_sq"], peak[1])


def test_adam_keeps_one_tangent_and_one_number_a_point():
    param = SPACES["lorentz"].parameter(9)
    state = state_tensors(rt.optim.RiemannianAdam([param]), param)
    assert {name: value.shape for name, value in state.items()} == {"exp_avg": (9, 5), "exp_avg_sq": (9, 1)}


@both_paths
@every_core_space
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (rt.optim.SparseRiemannianSGD, {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}),
        (rt.optim.SparseRiemannianAdam, {"betas": (0.5, 0.5), "amsgrad": True}),
    ],
    ids=["sgd", "amsgrad"],
)
def test_sparse_equals_dense_when_every_row_is_touched(space, kind, options, fused):
    dense = space.parameter(5, 2)
    lazy = twin(dense)
    optimizer = kind([dense, lazy], lr=0.02, fused=fused, **options)
    for t in range(1, 6):
        rows = torch.cat([torch.randperm(5), torch.randint(5, (6,))])
        gradient = sparse_rows(rows, torch.randn(11, *dense.shape[1:], dtype=dense.dtype) / t**2, dense.shape)
        step_with(
            optimizer, [dense, lazy], [gradient.to_dense(), gradient if t != 3 else gradient.to_dense()]
        )
    assert_close(lazy, dense)
    assert_close(state_tensors(optimizer, lazy), state_tensors(optimizer, dense))


@both_paths
def test_sparse_adam_equals_torch_sparse_adam(fused):
    ours = nn.Parameter(torch.randn(20, 3, dtype=torch.float64))
    theirs = nn.Parameter(ours.detach().clone())
    # The two place eps differently, so it is made negligible.
    optimizers = (
        rt.optim.RiemannianAdam([ours], eps=1e-30, fused=fused),
        torch.optim.SparseAdam([theirs], eps=1e-30),
    )
    for _ in range(10):
        gradient = sparse_rows(torch.randint(20, (6,)), torch.randn(6, 3, dtype=torch.float64), ours.shape)
        step_with(optimizers[0], [ours], [gradient])
        with torch.sparse.check_sparse_tensor_invariants():
            step_with(optimizers[1], [theirs], [gradient])
    assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("sparse_axes", [1, 2])
def test_plain_gradients_may_be_sparse_in_any_axes(dtype, sparse_axes):
    param = nn.Parameter(torch.randn(4, 3, dtype=dtype))
    gradient = torch.randn_like(param) * (torch.rand(4, 3) < 0.5)
    expected = param.detach() - 0.1 * gradient
    step_with(rt.optim.RiemannianSGD([param], 0.1), [param], [gradient.to_sparse(sparse_axes)])
    assert_close(param, expected)


def test_stabilize_projects_at_its_period():
    class Drifting(rt.Sphere):
        def retr(self, x, u):
            return x + u

    param = rt.ManifoldParameter(Drifting().random(3, 4))
    optimizer = rt.optim.RiemannianSGD([param], 0.1, momentum=0.9, stabilize=3)
    for step in range(1, 7):
        step_with(optimizer, [param], [torch.randn_like(param)])
        assert rt.Sphere().check_vector_on_tangent(param, optimizer.state[param]["momentum_buffer"]) == (
            step % 3 == 0
        )


def test_one_optimizer_trains_a_mixed_model():
    """A sparse table on the sphere and a dense Stiefel layer with a plain bias fit targets that they can reach."""
    table = rt.constrain(nn.Embedding(12, 3, sparse=True), "weight", rt.Sphere())
    layer = rt.constrain(nn.Linear(3, 5), "weight", rt.Stiefel())
    model = nn.Sequential(table, layer)
    targets = rt.Sphere().random(12, 3) @ rt.Stiefel().random(5, 3).T + 0.3
    optimizer = rt.optim.RiemannianAdam(model.parameters(), lr=0.05)
    schedule = lr_scheduler.CosineAnnealingLR(optimizer, 1500)
    for _ in range(1500):
        rows = torch.randint(12, (16,))
        optimizer.zero_grad()
        (model(rows) - targets[rows]).square().sum().backward()
        optimizer.step()
        schedule.step()
    assert_close(model(torch.arange(12)), targets, 1e-3)


@both_paths
def test_a_gradient_without_memory_and_parameters_tied_through_their_data(fused):
    first = nn.Parameter(torch.ones(100))
    second = nn.Parameter(first.data)
    optimizer = rt.optim.RiemannianSGD([first, second], lr=1.0, fused=fused)
    first.sgn().sum().backward()
    optimizer.step()
    assert torch.equal(first, torch.ones(100))
    step_with(optimizer, [first, second], [torch.ones(100), 10 * torch.ones(100)])
    assert torch.equal(first, torch.full((100,), -10.0))


def test_a_finished_schedule_and_numpy_options_can_be_loaded(tmp_path):
    param = nn.Parameter(torch.ones(2))
    optimizer = rt.optim.RiemannianAdam([param], betas=(0.9, np.float64(0.99)))
    schedule = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10, anneal_strategy="linear")
    for _ in range(10):
        step_with(optimizer, [param], [torch.ones(2)])
        schedule.step()
    assert optimizer.param_groups[0]["lr"] < 0
    torch.save(optimizer.state_dict(), tmp_path / "checkpoint")
    resumed = rt.optim.RiemannianAdam([param])
    resumed.load_state_dict(torch.load(tmp_path / "checkpoint", weights_only=True))
    assert resumed.state[param]["step"] == 10


def test_a_row_that_is_first_seen_late_moves_as_the_manual_says():
    table = rt.ManifoldParameter(torch.zeros(2, 3, dtype=torch.float64), rt.PoincareBall())
    optimizer = rt.optim.RiemannianAdam([table], lr=1e-3)
    optimizer.state[table]["step"] = 100_000
    step_with(optimizer, [table], [sparse_rows([1], torch.ones(1, 3).double(), table.shape)])
    assert table.manifold.dist0(table).tolist() == pytest.approx([0, 1e-3 * 0.1 / 0.001**0.5], rel=1e-5)
