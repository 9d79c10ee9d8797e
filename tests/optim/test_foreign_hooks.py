"""How the step of an optimizer from outside is wrapped: nesting, hooks, refusals and compiling."""

from functools import partial

import pytest
import torch
from torch import nn, optim

import riemtorch as rt
from tests.support.catalogue import (
    SPACES,
    Operations,
    assert_close,
    each,
    step_with,
    twin,
)
from tests.support.foreign_optimizers import Child, Descent, Wrapper, descended, network, train
from tests.support.processes import run_script

pytestmark = pytest.mark.usefixtures("device")


@each(
    "wrap",
    {"wrapper": lambda p: Wrapper(optim.SGD(p, lr=0.1)), "child": partial(Child, lr=0.1), "own": Descent},
)
def test_a_step_inside_another_is_retracted_once(wrap):
    space = SPACES["lorentz"]
    param = space.parameter(3)
    optim.SGD([nn.Parameter(torch.ones(1))])  # torch then hooks the parent's step too
    optimizer = wrap([param])
    for _ in range(2):
        x, gradient = param.detach().clone(), torch.randn_like(param)
        step_with(optimizer, [param], [gradient])
        assert_close(param.detach(), descended(space, x, gradient))


def test_frozen_points_follow_a_curvature_that_a_wrapper_steps():
    space = rt.Lorentz(learnable=True)
    frozen = rt.ManifoldParameter(space.random(3, 4).detach(), space, requires_grad=False)
    params = [rt.ManifoldParameter(space.random(3, 4)), *space.parameters()]
    step_with(Wrapper(optim.SGD(params, lr=0.1)), params, [torch.randn(3, 4), torch.tensor(3.0)])
    assert space.k < 0.9 and all(map(space.check_point_on_manifold, (frozen, params[0])))


def test_a_wrapper_leaves_the_step_to_one_of_ours():
    params = [param := SPACES["lorentz"].parameter(3), twin(param)]
    gradient = torch.randn_like(param)
    step_with(Wrapper(rt.optim.RiemannianAdam(params[:1])), params[:1], [gradient])
    step_with(rt.optim.RiemannianAdam(params[1:]), params[1:], [gradient])
    assert params[0].equal(params[1])


def test_an_optimizer_that_holds_one_of_ours_keeps_its_own_constraints():
    class Hybrid(optim.SGD):
        def step(self):
            self.other.step()
            super().step()

    space = SPACES["lorentz"]
    params = [space.parameter(3), space.parameter(3)]
    hybrid = Hybrid(params[:1], lr=0.1)
    hybrid.other = rt.optim.RiemannianSGD(params[1:], lr=0.1, fused=False)
    gradients = list(map(torch.randn_like, params))
    expected = [descended(space, x.detach().clone(), g) for x, g in zip(params, gradients, strict=True)]
    step_with(hybrid, params, gradients)
    assert_close([param.detach() for param in params], expected)


def test_a_manifold_tensor_is_kept_in_a_process_that_has_no_manifold_parameter(device):
    script = """
import sys, torch, riemtorch as rt
x = rt.ManifoldTensor([1.0, 0.0], rt.Sphere(), requires_grad=True, device=sys.argv[1])
x.grad = x.new_tensor([0.0, -0.75])
torch.optim.SGD([x], lr=1).step()
print(*x.tolist())
"""
    assert list(map(float, run_script(script, device).split())) == pytest.approx([0.8, 0.6])


def test_keeps_constraints_opts_out_and_changes_are_followed():
    layer = nn.Linear(3, 2)
    optimizer = optim.SGD(layer.parameters(), lr=0.1)
    optim.lr_scheduler.StepLR(optimizer, 1)  # it takes hold of the step

    def is_euclidean():
        start = layer.weight.detach().clone()
        step_with(optimizer, [layer.weight], [torch.ones(2, 3)])
        return torch.allclose(layer.weight, start - 0.1)

    assert is_euclidean()
    rt.constrain(layer, "weight", rt.Sphere())
    assert not is_euclidean() and rt.Sphere().check_point_on_manifold(layer.weight)
    optimizer.keeps_constraints = True
    assert is_euclidean()
    optimizer.keeps_constraints = False
    with pytest.warns(UserWarning, match="projected onto"):
        assert not is_euclidean()
    rt.unconstrain(layer, "weight")
    assert is_euclidean()


def test_hooks_see_points_and_the_users_gradients():
    param, seen = SPACES["lorentz"].parameter(3), []
    optimizer, gradient = optim.AdamW([param]), torch.randn_like(param)

    def look(*_):
        seen.append(param.manifold.check_point_on_manifold(param) and param.grad.equal(gradient))

    optimizer.register_step_pre_hook(look), optimizer.register_step_post_hook(look)
    step_with(optimizer, [param], [gradient])
    assert seen == [True, True]


def test_an_interrupted_step_leaves_points_and_gradients_as_they_were():
    class Interrupted(Descent):
        def step(self):
            super().step()
            raise KeyboardInterrupt

    param = SPACES["spd"].parameter(3)
    start, param.grad = param.detach().clone(), (gradient := torch.randn_like(param))
    with pytest.raises(KeyboardInterrupt):
        Interrupted([param]).step()
    assert param.equal(start) and param.grad is gradient and param.manifold is SPACES["spd"].manifold


def test_a_step_of_no_length_and_a_parameter_with_no_gradient_keep_their_bits():
    params = [SPACES["stiefel"].parameter(), SPACES["spd"].parameter(2), SPACES["spd"].parameter(2)]
    starts = [param.detach().clone() for param in params]
    for optimizer in (optim.AdamW(params, lr=0), Descent(params, lr=0)):
        step_with(optimizer, params, [torch.randn_like(params[0]), torch.randn_like(params[1]), None])
        assert all(map(torch.equal, params, starts)) and params[2].grad is None


class Averaging(Descent):
    def train(self): ...
    def eval(self): ...


class AveragingWrapper(Wrapper):
    def train(self): ...
    def eval(self): ...


def around_ours(kind):
    return lambda params, **options: kind(rt.optim.RiemannianSGD(params, lr=0.1))


def with_a_copy(make):
    def made(params):
        optimizer = make(params, lr=0.1)
        optimizer.state[params[1]]["z"] = params[1].detach().clone()
        return optimizer

    return made


@each(
    "make,message",
    {
        "lbfgs": (optim.LBFGS, "LBFGS cannot keep parameter 1 .*Sphere.*RiemannianLBFGS"),
        "differentiable": (partial(optim.SGD, differentiable=True), "differentiable=True"),
        "schedule-free": (Averaging, "train.. and eval.. .*get_ema_multi_avg_fn"),
        "d-adaptation": (type("DAdaptSGD", (Descent,), {}), "Prodigy"),
        "trac": (type("TRAC", (Descent,), {}), "Prodigy"),
        "second-order": (Descent, "has a graph.*PSGD"),
        "wrapped-torch": (with_a_copy(optim.SGD), "state 'z' is a copy"),
        "wrapped-ours": (with_a_copy(rt.optim.RiemannianSGD), "state 'z' is a copy"),
        "lookahead-around-ours": (with_a_copy(around_ours(Wrapper)), "state 'z' is a copy"),
        "schedule-free-around-ours": (around_ours(AveragingWrapper), "train.. and eval.."),
    },
)
def test_what_cannot_be_right_is_refused_before_anything_moves(make, message):
    params = [nn.Parameter(torch.ones(2).double()), SPACES["sphere"].parameter(3)]
    starts = [param.detach().clone() for param in params]
    for param in params:
        param.grad = param.exp()
    with pytest.raises(TypeError, match=message):
        make(params).step(lambda: torch.ones(()))
    assert all(map(torch.equal, params, starts))


def test_a_step_with_its_own_geometry_is_refused_until_it_says_so():
    sphere = rt.Sphere()

    class OwnGeometry(optim.Optimizer):
        @torch.no_grad()
        def step(self, closure=None):
            for x in self.param_groups[0]["params"]:
                x.copy_(sphere.retr(x, -sphere.egrad2rgrad(x, x.grad)))

    param = rt.ManifoldParameter(torch.tensor([1.0, 0.0]), sphere)
    optimizer, param.grad = OwnGeometry([param], {}), torch.tensor([5.0, -0.75])
    with pytest.raises(TypeError, match=r"OwnGeometry cannot keep.*keeps_constraints = True"):
        optimizer.step()
    assert param.tolist() == [1, 0]
    optimizer.keeps_constraints = True
    optimizer.step()
    assert param.tolist() == pytest.approx([0.8, 0.6])


def test_our_optimizers_keep_what_a_wrapper_adds_to_a_plain_parameters_state():
    params = [nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))]
    optimizer = with_a_copy(partial(rt.optim.RiemannianSGD, momentum=0.9))(params)
    step_with(optimizer, params, [torch.ones(2)] * 2)
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[params[1]]["z"].equal(torch.ones(2))


def test_equal_parameters_share_their_retraction():
    def products(count):
        params = [SPACES["stiefel"].parameter() for _ in range(count)]
        optimizer = optim.AdamW(params)
        step_with(optimizer, params, params)
        with Operations() as operations:
            optimizer.step()
        return sum("mm" in name for name in operations.names)

    assert products(2) == products(20) > 0


def test_a_compiled_step_is_riemannian_too():
    model, reference, graphs = network(), network(), []
    optimizer = optim.AdamW(model.parameters(), lr=0.03)
    optimizer.step = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph)
    expected = train(reference, optim.AdamW(reference.parameters(), lr=0.03), range(3))
    train(model, optimizer, range(2))
    count = len(graphs)
    assert_close(train(model, optimizer, range(2, 3)), expected, 1e-5)
    assert len(graphs) == count and any("lerp" in graph.code for graph in graphs)


def test_a_step_that_must_be_one_graph_is_refused():
    param = SPACES["sphere"].parameter(3)
    start, param.grad = param.detach().clone(), torch.randn_like(param)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="fullgraph=False"):
        torch.compile(optim.SGD([param]).step, fullgraph=True, backend="eager")()
    assert param.equal(start)
