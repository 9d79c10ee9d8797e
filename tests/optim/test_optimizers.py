"""What every optimizer does, on every manifold."""

import copy
import io

import pytest
import torch
from torch import nn

import riemtorch as rt
from tests.support.catalogue import (
    DENSE_ONLY,
    OPTIMIZERS,
    SPACES,
    VARIANTS,
    assert_close,
    each,
    every_core_space,
    every_optimizer,
    every_sparse_optimizer,
    sparse_rows,
    state_tensors,
    step_with,
    twin,
)

pytestmark = pytest.mark.usefixtures("device")


def mixed_parameters(dtype=torch.float64):
    plain = nn.Parameter(torch.randn(4, 3, dtype=dtype))
    return [plain, *(SPACES[name].parameter(4, dtype=dtype) for name in ("sphere", "lorentz", "stiefel"))]


def started(optimizer):
    """SOAP's first step moves nothing, so a test of a single step takes that one beforehand."""
    if isinstance(optimizer, rt.optim.SOAP):
        params = [param for group in optimizer.param_groups for param in group["params"]]
        step_with(optimizer, params, list(map(torch.zeros_like, params)))
    return optimizer


def noise(params):
    return [torch.randn_like(param) for param in params]


@pytest.mark.thinned(times=2)
@every_optimizer
@every_core_space
@pytest.mark.slow_on_cuda
def test_reaches_a_known_optimum(make, space):
    manifold, param = space.manifold, space.parameter(3)
    target = manifold.retr(param.detach(), space.tangent(param.detach(), 0.4))
    optimizer = make([param])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300)

    def closure():
        optimizer.zero_grad()
        miss = param - target
        loss = manifold.inner(target, manifold.proju(target, miss)).sum()
        loss.backward()
        return loss

    for _ in range(300):
        optimizer.step(closure)
        schedule.step()
        if torch.dist(param, target) < 1e-5:
            break
    manifold.assert_check_point_on_manifold(param)
    assert_close(param, target, 1e-3)


@pytest.mark.thinned(times=2)
@every_optimizer
@every_core_space
def test_a_step_leaves_gradients_and_strides_alone(make, space):
    values = space.random(3, 2)
    params = [
        rt.ManifoldParameter(values.clone(), space.manifold),
        rt.ManifoldParameter(values.transpose(0, 1), space.manifold),
    ]
    strides, gradients = [param.stride() for param in params], noise(params)
    optimizer = make(params, weight_decay=0.1, decoupled_weight_decay=False, maximize=True, stabilize=2)
    for _ in range(3):
        step_with(optimizer, params, gradients)
        assert all(
            torch.equal(param.grad, gradient) for param, gradient in zip(params, gradients, strict=True)
        )
    assert [param.stride() for param in params] == strides
    for param in params:
        space.manifold.assert_check_point_on_manifold(param)


@every_sparse_optimizer
@every_core_space
def test_a_sparse_step_touches_only_its_rows(make, space):
    param = space.parameter(7)
    optimizer = make([param], weight_decay=0.1, decoupled_weight_decay=False, stabilize=1)
    step_with(optimizer, [param], [torch.randn_like(param).to_sparse(1)])
    watched = {"point": param} | {
        n: v for n, v in state_tensors(optimizer, param).items() if v.shape[:1] == (7,)
    }
    before = {name: value.detach().clone() for name, value in watched.items()}
    step_with(optimizer, [param], [sparse_rows([5, 1, 5], torch.randn_like(param[:3]), param.shape)])
    for name, value in watched.items():
        assert torch.equal(value[[0, 2, 3, 4, 6]], before[name][[0, 2, 3, 4, 6]]), name
    assert not torch.equal(param[1], before["point"][1])
    assert not torch.equal(param[5], before["point"][5])
    assert not param.grad.is_coalesced()
    space.manifold.assert_check_point_on_manifold(param)


@every_optimizer
def test_maximize_negates_the_gradient(make):
    params = mixed_parameters()
    others = [twin(param) for param in params]
    down, up = make(params, weight_decay=0.1), make(others, weight_decay=0.1, maximize=True)
    for _ in range(3):
        gradients = noise(params)
        step_with(down, params, gradients)
        step_with(up, others, [-gradient for gradient in gradients])
    assert_close(others, params)


@every_optimizer
@pytest.mark.parametrize("name", ["euclidean-vectors", "ball-exp", "lorentz-k", "sphere", "stiefel"])
def test_decoupled_decay_shrinks_the_distance_to_the_origin(make, name):
    space = SPACES[name]
    param, origin = space.parameter(3), space.manifold.origin(space.point, dtype=torch.float64)
    start = param.detach().clone()
    optimizer = started(make([param], lr=0.5, weight_decay=0.2, decoupled_weight_decay=True))
    if isinstance(optimizer, rt.optim.LAMB):  # its step is lr times the distance, whatever the decay
        optimizer.param_groups[0].update(lr=0.1, min_radius=0.0)
    step_with(optimizer, [param], [0 * start])
    if space.manifold.compact:
        assert_close(param, start)
    else:
        assert_close(space.manifold.dist(origin, param), 0.9 * space.manifold.dist(origin, start))


@every_optimizer
def test_groups_have_their_own_options(make):
    first, second, late = (SPACES["lorentz"].parameter(3) for _ in range(3))
    optimizer = make([{"params": [first]}, {"params": [second], "lr": 0.0, "name": "frozen"}])
    optimizer.add_param_group({"params": [late], "lr": 0.0})
    starts = [param.detach().clone() for param in (first, second, late)]
    step_with(started(optimizer), [first, second, late], noise(starts))
    assert (first - starts[0]).abs().max() > 1e-4
    assert_close([second, late], starts[1:])
    optimizer.param_groups[2]["lr"] = 0.1
    step_with(optimizer, [first, second, late], [None, None, torch.ones_like(late)])
    assert (late - starts[2]).abs().max() > 1e-4


@every_sparse_optimizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("sparse", [False, True])
def test_resuming_is_exact(make, dtype, sparse):
    params = mixed_parameters(dtype)
    optimizer = make(params)
    gradients = [noise(params) for _ in range(6)]
    for step in gradients if sparse else []:
        step[2] = step[2].to_sparse(1)
    for step in gradients[:3]:
        step_with(optimizer, params, step)
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    others = copy.deepcopy(params)
    resumed = make(others, lr=123.0)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    copies, copied = copy.deepcopy((params, optimizer))
    for step in gradients[3:]:
        step_with(optimizer, params, step)
        step_with(resumed, others, step)
        step_with(copied, copies, step)
    assert_close(others, params, 0)
    assert_close(copies, params, 0)


@each("make", OPTIMIZERS | DENSE_ONLY, slow={*VARIANTS, "psgd", "shampoo", "soap", "kfac"})
@pytest.mark.slow_on_cuda
def test_half_precision_accumulates_steps_below_its_resolution(make):
    params = mixed_parameters(torch.bfloat16)
    wide = [rt.ManifoldParameter(param.detach().float(), rt.manifold_of(param)).proj_() for param in params]
    starts, gradients = [param.detach().clone() for param in wide], noise(params)
    gradients[2] = (
        params[2].detach().clone()
    )  # a linear cost has a minimum on the hyperboloid only if timelike
    narrow_optimizer, wide_optimizer = make(params, lr=5e-4), make(wide, lr=5e-4)
    for _ in range(200):
        # A constant gradient is diagonal in SOAP's basis, which then scales mere rounding error up to a step.
        noisy = [gradient + torch.randn_like(gradient) / 4 for gradient in gradients]
        step_with(narrow_optimizer, params, noisy)
        step_with(wide_optimizer, wide, [gradient.float() for gradient in noisy])
    for param, reference, start in zip(params, wide, starts, strict=True):
        assert (param - reference).norm() < 0.2 * (start - reference).norm()


@every_optimizer
def test_a_step_inside_autocast_keeps_full_precision(make, device):
    param = SPACES["stiefel"].parameter(2, dtype=torch.float32)
    other, gradient = twin(param), torch.randn_like(param)
    with torch.autocast(device):
        step_with(started(make([param])), [param], [gradient])
    step_with(started(make([other])), [other], [gradient])
    assert torch.equal(param, other)


@every_optimizer
def test_autograd_notices_a_step(make):
    param = SPACES["sphere"].parameter(2)
    loss = param.square().sum()
    step_with(started(make([param])), [param], noise([param]))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@every_sparse_optimizer
def test_scalars_empty_tensors_and_missing_gradients(make):
    scalar, empty, idle = (nn.Parameter(torch.ones(shape)) for shape in [(), (0, 3), (2,)])
    table, no_points = SPACES["sphere"].parameter(3), SPACES["lorentz"].parameter(0)
    params, start = [scalar, empty, idle, table, no_points], table.detach().clone()
    nothing = sparse_rows([], torch.empty(0, 5, dtype=torch.float64), table.shape)
    step_with(
        started(make(params)),
        params,
        [torch.ones(()), torch.ones(0, 3), None, nothing, torch.ones_like(no_points)],
    )
    assert scalar < 1
    assert torch.equal(idle, torch.ones(2))
    assert torch.equal(table, start)


@every_optimizer
def test_state_follows_a_parameter_that_is_cast_or_constrained_later(make):
    layer = nn.Linear(4, 3)
    optimizer = make(layer.parameters())
    rt.constrain(layer, "weight", rt.Lorentz())
    step_with(optimizer, list(layer.parameters()), noise(layer.parameters()))
    layer.double().weight.proj_()
    step_with(optimizer, list(layer.parameters()), noise(layer.parameters()))
    rt.Lorentz().assert_check_point_on_manifold(layer.weight)
    assert all(value.dtype == torch.float64 for value in state_tensors(optimizer, layer.weight).values())


@pytest.mark.parametrize("kind", [rt.optim.Shampoo, rt.optim.SOAP, rt.optim.Muon, rt.optim.LAMB])
@pytest.mark.parametrize(
    ("manifold", "shape"),
    [
        (rt.Sphere(), (1000, 5)),
        (rt.Sphere(), (30, 30, 5)),
        (rt.Euclidean(1), (30, 30, 5)),
        (rt.Euclidean(), (1000, 5)),
    ],
)
def test_a_large_table_of_points_gets_no_dense_factor_along_them(kind, manifold, shape):
    table = rt.ManifoldParameter(manifold.random(shape))
    optimizer = kind([table])
    step_with(optimizer, [table], noise([table]))
    for value in state_tensors(optimizer, table).values():
        assert value.shape == shape or value.shape[-2:].numel() in (1, 5 * 5, shape[0])


@every_optimizer
@pytest.mark.parametrize("scheduler", ["OneCycleLR", "CyclicLR"])
def test_schedulers_that_cycle_momentum(make, scheduler):
    params = mixed_parameters()
    optimizer = make(params)
    arguments = (0.01, 6) if scheduler == "OneCycleLR" else (0.001, 0.01, 2)
    schedule = getattr(torch.optim.lr_scheduler, scheduler)(optimizer, *arguments)
    others = copy.deepcopy(params)
    by_hand = make(others)
    for _ in range(5):
        gradients = noise(params)
        by_hand.param_groups[0].update(optimizer.param_groups[0] | {"params": others})
        step_with(optimizer, params, gradients)
        step_with(by_hand, others, gradients)
        schedule.step()
    assert_close(params, others, 0)


@pytest.mark.parametrize(
    ("kind", "start", "change", "message"),
    [
        (rt.optim.Shampoo, {}, {"graft": "adam"}, "options changed"),
        (rt.optim.SOAP, {"max_dense_size": 0}, {"max_dense_size": 9}, "options changed"),
        (rt.optim.LAMB, {}, {"upper_bound": 2.0}, "not bounded"),
    ],
)
def test_a_change_that_the_state_cannot_follow_is_refused(kind, start, change, message):
    params = mixed_parameters()
    optimizer = kind(params, **start)
    step_with(optimizer, params, noise(params))
    optimizer.param_groups[0].update(change)
    with pytest.raises(ValueError, match=message):
        optimizer.step()


def test_decay_without_a_logmap_descends_the_ambient_norm():
    class Stretched(rt.Manifold):
        ndim = 1
        projx, retr = staticmethod(lambda x: x), staticmethod(torch.add)
        proju, egrad2rgrad = staticmethod(lambda x, u: u), staticmethod(lambda x, u: u / 4)

        def inner(self, x, u, v=None, *, keepdim=False):
            return 4 * (u * (u if v is None else v)).sum(-1, keepdim=keepdim)

    param = rt.ManifoldParameter(torch.ones(3), Stretched())
    optimizer = rt.optim.RiemannianSGD([param], lr=0.5, weight_decay=0.8, decoupled_weight_decay=True)
    step_with(optimizer, [param], [torch.zeros(3)])
    assert_close(param, torch.full((3,), 0.9), 1e-7)


@every_optimizer
def test_a_dense_step_reads_nothing_back_from_the_device(make):
    params = [rt.ManifoldParameter(p.detach().to("meta"), rt.manifold_of(p)) for p in mixed_parameters()]
    optimizer = make(params, weight_decay=0.1)
    if isinstance(optimizer, rt.optim.Shampoo):  # a refresh of its roots asks whether they failed
        optimizer.param_groups[0]["start_preconditioning_step"] = 2
    for _ in range(2):
        step_with(optimizer, params, noise(params))
    assert optimizer.state[params[0]]["step"] == 2
    assert all(value.is_meta for param in params for value in state_tensors(optimizer, param).values())
