"""torch's optimizers, and others that know no manifolds, on constrained parameters."""

import copy
import io
import math
from functools import partial

import pytest
import torch
from torch import nn, optim

import riemtorch as rt
from tests.support.catalogue import (
    SPACES,
    assert_close,
    at_radius_8,
    each,
    every_core_space,
    every_space,
    sparse_rows,
    step_with,
    twin,
)
from tests.support.foreign_optimizers import Descent, descended, loss_of, network, train

pytestmark = pytest.mark.usefixtures("device")

TORCH = {
    "sgd": partial(optim.SGD, lr=0.03, momentum=0.8, nesterov=True),
    "asgd": partial(optim.ASGD, lr=0.1),
    "adam": partial(optim.Adam, lr=0.03, amsgrad=True),
    "adamw": partial(optim.AdamW, lr=0.03),
    "adamax": partial(optim.Adamax, lr=0.03),
    "nadam": partial(optim.NAdam, lr=0.03),
    "radam": partial(optim.RAdam, lr=0.1),
    "adagrad": partial(optim.Adagrad, lr=0.1),
    "adadelta": partial(optim.Adadelta, lr=5.0),
    "rmsprop": partial(optim.RMSprop, lr=0.01, centered=True),
    "rprop": partial(optim.Rprop, lr=0.01),
    "adafactor": partial(optim.Adafactor, lr=0.05),
    "muon": partial(optim.Muon, lr=0.03),
}
every_torch_optimizer = each("make", TORCH)


def test_every_optimizer_of_torch_is_tested():
    kinds = {
        kind for kind in vars(optim).values() if isinstance(kind, type) and issubclass(kind, optim.Optimizer)
    }
    assert kinds - {make.func for make in TORCH.values()} == {optim.Optimizer, optim.SparseAdam, optim.LBFGS}


@every_space
def test_sgd_takes_the_riemannian_gradient_step(space):
    params = [space.parameter(3), space.parameter(3), space.parameter()]
    starts, gradients = [p.detach().clone() for p in params], list(map(torch.randn_like, params))
    step_with(optim.SGD(params, lr=0.1), params, gradients)
    for param, x, gradient in zip(params, starts, gradients, strict=True):
        assert_close(param.detach(), descended(space, x, gradient).detach())


@every_space
def test_adamw_is_its_equations_in_frame_coordinates(space):
    param, manifold = space.parameter(3), space.manifold
    optimizer, x, m, v = (
        optim.AdamW([param], lr=0.05, weight_decay=0.3, eps=1e-4),
        param.detach().clone(),
        0,
        0,
    )
    for step in range(1, 4):
        gradient = torch.randn_like(x)
        step_with(optimizer, [param], [gradient])
        with torch.no_grad():
            g = manifold._egrad2frame(x, gradient)
            g = torch.view_as_real(g) if space.complex else g
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            d = m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-4)
            d = torch.view_as_complex(d.contiguous()) if space.complex else d
            x = manifold.retr(x, 0.05 * (0.3 * manifold.toward_origin(x) - manifold.from_frame(x, d)))
        assert_close(param.detach(), x, 1e-9)


@pytest.mark.thinned(times=2)
@every_torch_optimizer
@every_space
def test_the_loss_halves_and_points_stay_on_the_manifold(make, space):
    if make.func is optim.Muon and (len(space.point) > 2 or space.complex):
        pytest.skip("torch's Muon takes real matrices")
    if make.func is optim.Adafactor and space.complex:
        pytest.skip("torch's Adafactor takes real tensors")
    param = space.parameter(
        *(4, 3)[: 2 - len(space.point)] if len(space.point) < 3 else (), dtype=torch.float32
    )
    target = space.manifold.retr(param.detach(), space.tangent(param.detach(), 0.8)).detach()
    optimizer = make([param])

    def loss():
        optimizer.zero_grad()
        value = (space.invariant(param) - space.invariant(target)).abs().square().sum(-1).mean()
        value.backward()
        return value.item()

    first = optimizer.step(loss)
    assert any(optimizer.step(loss) < first / 2 for _ in range(300))
    space.manifold.assert_check_point_on_manifold(param)


@each("make", {name: TORCH[name] for name in ("sgd", "adamw", "rprop")})
def test_it_finds_the_leading_eigenvectors(make):
    basis = rt.Stiefel().random(8, 8, dtype=torch.float64).detach()
    matrix, param = basis * torch.arange(8.0) @ basis.T / 4, SPACES["stiefel"].manifold.random(8, 3).double()
    optimizer = make([param := rt.ManifoldParameter(param).proj_()])
    for _ in range(300):
        step_with(optimizer, [param], [-2 * matrix @ param.detach()])
    assert abs((param.T @ matrix @ param).trace() - (7 + 6 + 5) / 4) < 1e-4


def test_adamw_takes_the_same_path_on_the_ball_and_on_lorentz():
    lorentz, ball = rt.Lorentz(), rt.PoincareBall(retraction="exp")
    x, targets = (lorentz.random(5, 4, dtype=torch.float64).detach() for _ in range(2))
    runs = [(rt.ManifoldParameter(x.clone(), lorentz), targets)]
    runs.append((rt.ManifoldParameter(lorentz.to_poincare(x), ball), lorentz.to_poincare(targets)))
    for param, target in runs:
        optimizer = optim.AdamW([param], lr=0.05, weight_decay=0.2)
        for _ in range(10):
            optimizer.zero_grad()
            param.manifold.dist2(param, target).sum().backward()
            optimizer.step()
    assert_close(lorentz.to_poincare(runs[0][0]), runs[1][0].detach(), 1e-9)
    assert lorentz.dist(x, runs[0][0]).min() > 0.3


@each("manifold", {"ball": rt.PoincareBall(), "lorentz": rt.Lorentz()})
def test_a_step_far_from_the_origin_is_as_long_as_on_flat_space(manifold):
    param, start, gradients = at_radius_8(manifold)
    step_with(optim.AdamW([param], lr=0.05, weight_decay=0), [param], gradients[:1])
    lengths = manifold.dist(start, manifold.projx(param.double()))
    expected = 0.05 * math.sqrt(4 if manifold.name == "PoincareBall" else 3)
    assert (lengths / expected - 1).abs().max() < 0.1


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_a_step_on_spd_does_not_depend_on_the_units(scale):
    manifold, gradient = rt.SymmetricPositiveDefinite(), torch.randn(3, 3)
    start = manifold.random(3, 3).detach()
    params = [rt.ManifoldParameter(start * factor, manifold) for factor in (1, scale)]
    step_with(optim.AdamW(params, lr=0.01, weight_decay=0), params, [gradient, gradient / scale])
    assert_close(params[1] / scale, params[0].detach(), 1e-5)


@each("make", {name: TORCH[name] for name in ("adamw", "muon", "adafactor")})
@pytest.mark.parametrize("shape", [(8, 768), (768, 8)])
def test_a_learning_rate_moves_a_stiefel_weight_as_far_as_a_plain_one(make, shape):
    weight = rt.constrain(nn.Linear(*shape[::-1]), "weight", rt.Stiefel()).weight
    start, gradient = weight.detach().clone(), torch.randn(shape)
    params = [weight, nn.Parameter(start.clone())]
    step_with(make(params, lr=1e-3), params, [gradient, gradient])
    assert 0.97 < (params[0] - start).norm() / (params[1] - start).norm() < 1.03


@each("make", {"adamw": optim.AdamW, "coupled": optim.SGD, "unknown": Descent})
@each("space", {name: SPACES[name] for name in ("ball-exp", "lorentz", "spd-log-euclidean")})
def test_weight_decay_shrinks_the_distance_from_the_origin(make, space):
    param = space.parameter(3)
    origin = space.manifold.origin(param.shape, dtype=torch.float64)
    before = space.manifold.dist(origin, param)
    step_with(make([param], lr=0.1, weight_decay=0.5), [param], [torch.zeros_like(param)])
    assert_close(space.manifold.dist(origin, param), 0.95 * before)


@each("make", {"adamw": optim.AdamW, "coupled": optim.Adam, "unknown": Descent})
@each("space", {name: SPACES[name] for name in ("sphere", "stiefel-wide-filters", "unitary")})
def test_nothing_decays_on_a_compact_manifold(make, space):
    params = [param := space.parameter(3), twin(param)]
    optimizer = make([{"params": params[:1], "weight_decay": 0}, {"params": params[1:]}], 0.1, weight_decay=2)
    for _ in range(3):
        step_with(optimizer, params, [torch.randn_like(param)] * 2)
    assert_close(*(param.detach() for param in params))


@every_torch_optimizer
def test_plain_parameters_keep_their_bits_and_gradients_stay_the_users(make):
    point, plain = SPACES["lorentz"].parameter(3, dtype=torch.float32), nn.Parameter(torch.randn(3, 5))
    alone = nn.Parameter(plain.detach().clone())
    optimizers = make([point, plain]), make([alone])
    for _ in range(3):
        gradient = torch.randn(3, 5)
        point.grad, plain.grad, alone.grad = given = [gradient.clone() for _ in range(3)]
        for optimizer in optimizers:
            optimizer.step()
        assert point.grad is given[0] and point.grad.equal(gradient)
    assert plain.equal(alone)
    assert type(point) is rt.ManifoldParameter and point.manifold is SPACES["lorentz"].manifold


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad])
@pytest.mark.parametrize("option", ["foreach", "fused"])
def test_foreach_and_fused_steps_equal_the_plain_one(kind, option, device):
    if kind is optim.Adagrad and option == "fused" and device != "cpu":
        pytest.skip("not every release of torch has it on CUDA")
    results = []
    for options in ({option: True}, {"foreach": False}):
        model = network(torch.float64)
        convolution = rt.constrain(nn.Conv2d(2, 3, 2).double(), "weight", rt.Stiefel())
        rt.project_(convolution).to(memory_format=torch.channels_last)
        optimizer = kind([*model.parameters(), convolution.weight], lr=0.03, **options)
        for step in range(4):
            optimizer.zero_grad()
            (loss_of(model, step) + convolution.weight[0, 1].exp().sum()).backward()
            optimizer.step()
        results.append([*model.parameters(), convolution.weight])
    assert_close(*results, 1e-7)


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_changes_nothing_and_an_overflow_moves_nothing(fused, device):
    model, reference = network(), network()
    optimizer = optim.AdamW(model.parameters(), lr=0.03, fused=fused)
    scaler = torch.amp.GradScaler(device, init_scale=1024.0)
    for step, factor in [(0, 1), (1, math.inf), (1, 1), (2, 1)]:
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step) * factor).backward()
        before = model[3].weight.detach().clone()
        scaler.step(optimizer)
        scaler.update()
        assert model[3].weight.equal(before) == (factor != 1)
    expected = train(reference, optim.AdamW(reference.parameters(), lr=0.03, fused=fused), range(3))
    assert_close([param.detach() for param in model.parameters()], expected, 1e-5)


@each("make", {"adamw": TORCH["adamw"], "unknown": Descent})
@pytest.mark.parametrize("by_name", [False, True])
def test_a_closure_sees_points_and_gives_the_same_step(make, by_name):
    model, reference, seen = network(torch.float64), network(torch.float64), []
    optimizer = make(model.parameters())

    def closure():
        seen.append(model[0].weight.manifold.check_point_on_manifold(model[0].weight))
        optimizer.zero_grad()
        (loss := loss_of(model, len(seen) - 1)).backward()
        return loss

    first = loss_of(model)
    losses = [optimizer.step(closure=closure) if by_name else optimizer.step(closure) for _ in range(3)]
    assert seen == [True] * 3
    assert_close(losses[0], first)
    assert_close(list(model.parameters()), train(reference, make(reference.parameters()), range(3)))


def test_a_closure_that_is_called_after_a_trial_move_sees_the_retracted_point():
    class Extragradient(optim.Optimizer):
        @torch.no_grad()
        def step(self, closure):
            (param,) = self.param_groups[0]["params"]
            start = param.clone()
            for _ in range(2):
                torch.enable_grad()(closure)()
                param.copy_(start - 0.1 * param.grad)

    space = SPACES["lorentz"]
    param, target, manifold = space.parameter(3), space.random(3), space.manifold
    x = param.detach().clone()

    def closure():
        param.grad = torch.autograd.grad(manifold.dist2(param, target).sum() / 2, param)[0]

    Extragradient([param], {}).step(closure)
    trial = manifold.expmap(x, 0.1 * manifold.logmap(x, target))
    heading = manifold.from_frame(x, manifold.to_frame(trial, manifold.logmap(trial, target)))
    assert_close(param.detach(), manifold.expmap(x, 0.1 * heading), 1e-9)


@pytest.mark.thinned
@each("make", {name: make for name, make in TORCH.items() if name != "muon"})
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_equals_an_uninterrupted_one(make, dtype):
    model, resumed, file = network(dtype), network(dtype), io.BytesIO()
    optimizer = make(model.parameters())
    train(model, optimizer, range(3))
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    file.seek(0)
    second = make(resumed.parameters())
    for target, state in zip((resumed, second), torch.load(file), strict=True):
        target.load_state_dict(state)
    if (
        dtype is torch.bfloat16
    ):  # torch rounds some optimizers' scalars to the parameter's dtype when it loads
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_close(train(resumed, second, range(3, 6)), train(model, optimizer, range(3, 6)), 0)


@pytest.mark.thinned
@every_space
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_rounded_once(space, dtype):
    if space.complex:
        pytest.skip("torch has no complex bfloat16")
    manifold = space.manifold
    param = rt.ManifoldParameter(manifold.cast(space.random(3, dtype=torch.float32), dtype), manifold)
    x, gradient = param.detach().float(), torch.randn_like(param)
    step_with(optim.SGD([param], lr=0.1), [param], [gradient])
    manifold.assert_check_point_on_manifold(param)
    assert_close(param.detach().float(), descended(space, x, gradient.float()), 4 * torch.finfo(dtype).eps)


def test_a_step_under_autocast_keeps_its_precision(device):
    params = [param := SPACES["stiefel"].parameter(dtype=torch.float32), twin(param)]
    gradient = torch.randn_like(param)
    step_with(optim.AdamW(params[:1]), params[:1], [gradient])
    with torch.autocast(device, torch.bfloat16):
        step_with(optim.AdamW(params[1:]), params[1:], [gradient])
    assert params[0].equal(params[1])


@pytest.mark.thinned
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@each("make", {"sparse-adam": optim.SparseAdam, "adagrad": optim.Adagrad, "sgd": optim.SGD})
@every_space
def test_a_sparse_step_is_the_dense_one_in_its_rows_and_leaves_the_others(make, space):
    if space.complex and make is optim.SparseAdam:
        pytest.skip("torch's SparseAdam takes real tensors")
    param = space.parameter(5)
    start, dense = param.detach().clone(), twin(param)
    gradient = sparse_rows([3, 1, 3], torch.randn_like(start[:3]), start.shape)
    if space.complex and make is optim.Adagrad:
        pytest.skip("torch's sparse Adagrad squares a complex number, and its dense one each part")
    options = {"eps": 1e-3} if make is not optim.SGD else {}
    param.grad = gradient
    make([param], lr=0.1, **options).step()
    reference = (
        partial(optim.Adam, eps=1e-3 / 0.001**0.5) if make is optim.SparseAdam else partial(make, **options)
    )
    step_with(reference([dense], lr=0.1), [dense], [gradient.to_dense()])
    assert_close(param.detach(), dense.detach(), 1e-9)
    assert param[[0, 2, 4]].equal(start[[0, 2, 4]]) and not param[[1, 3]].equal(start[[1, 3]])
    assert param.grad is gradient


def test_momentum_moves_rows_that_a_sparse_gradient_leaves_out():
    params = [param := SPACES["lorentz"].parameter(5), twin(param)]
    optimizer = optim.SGD([{"params": [param]} for param in params], lr=0.1, momentum=0.9)
    for rows in ([0, 1], [2, 2]):
        gradient = sparse_rows(rows, torch.randn_like(param[:2]), param.shape)
        step_with(optimizer, params, [gradient, gradient.to_dense()])
    assert_close(*(param.detach() for param in params))


def test_points_step_in_the_curvature_of_their_gradient_and_then_follow_it():
    space = rt.Lorentz(learnable=True).double()
    params = [rt.ManifoldParameter(space.random(3, 4, dtype=torch.float64)), *space.parameters()]
    gradients, x = [torch.randn(3, 4).double(), torch.tensor(3.0).double()], params[0].detach().clone()
    expected = space.retr(x, -0.1 * space.egrad2rgrad(x, gradients[0])).detach()
    step_with(optim.SGD(params, lr=0.1), params, gradients)
    assert space.k < 0.9 and space.check_point_on_manifold(params[0])
    assert_close(params[0][:, 1:].detach(), expected[:, 1:])


@every_core_space
@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_a_point_with_a_faulty_gradient_sits_the_step_out(space, fault):
    if space.manifold._is_flat:
        pytest.skip("it is a plain parameter")
    params = [param := space.parameter(3), twin(param)]
    start, optimizer, gradient = param.detach().clone(), optim.AdamW(params, lr=0.1), torch.randn_like(param)
    faulty = gradient.clone()
    faulty[1] = fault
    with pytest.warns(RuntimeWarning, match="parameter 0 of group 0.*skipped"):
        for _ in range(1 if param.is_cpu else 100):  # a device's count is fetched now and then
            step_with(optimizer, params, [faulty, gradient])
    assert param[1].equal(start[1])
    assert_close(param[::2].detach(), params[1][::2].detach())
    assert all(value.isfinite().all() for value in optimizer.state[param].values())
