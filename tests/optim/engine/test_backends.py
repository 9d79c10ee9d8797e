"""A back end, and a kernel for a manifold, added from outside the package."""

import pytest
import torch
from torch import nn

import riemtorch as rt
from riemtorch.kernels import register_kernel
from riemtorch.optim.engine import Backend, Update, record_step
from tests.support.catalogue import SPACES, assert_close, sparse_rows, step_with, twin
from tests.support.outside import Shell, ShellWithKernel


class NumpyUpdate(Update):
    def run(self, gradients, options, context):
        for task in self.tasks:
            gradient = gradients[task.block.positions[0]].to_dense()
            task.block.lead.param.detach().numpy()[...] -= options["lr"] * gradient.numpy()
        record_step(self.tasks)


class NumpyBackend(Backend):
    """Plain gradient descent on plain parameters."""

    def __init__(self):
        self.offers = []

    def take(self, group, tasks, gradients, context):
        self.offers.append([task.sparse for task in tasks])
        return [NumpyUpdate([task]) for task in tasks if task.block.lead.flat]


def test_a_back_end_takes_what_it_can_and_is_asked_once():
    params = [nn.Parameter(torch.randn(4, 3).double()) for _ in range(2)] + [SPACES["sphere"].parameter(2)]
    others, backend = [twin(param) for param in params], NumpyBackend()
    ours, reference = (rt.optim.RiemannianSGD(own, lr=0.1) for own in (params, others))
    for step in range(4):
        if step == 1:
            ours.backends = (backend, *ours.backends)
        gradients = [torch.randn_like(param) for param in params]
        gradients[1] = sparse_rows([3, 0, 3], gradients[1][:3], (4, 3))
        step_with(ours, params, gradients)
        step_with(reference, others, gradients)
    assert backend.offers == [[False, True, False]]
    assert_close(params, others)
    assert [ours.state[param]["step"] for param in params] == [4] * 3


def test_an_update_that_no_longer_holds_has_its_tasks_offered_again(monkeypatch):
    param, answers = nn.Parameter(torch.ones(2)), iter([True, True, False, True])
    monkeypatch.setattr(NumpyUpdate, "bind", lambda *_: next(answers))
    optimizer = rt.optim.RiemannianSGD([param], lr=0.25)
    optimizer.backends = [backend := NumpyBackend()]
    for _ in range(3):
        step_with(optimizer, [param], [torch.ones(2)])
    assert (len(backend.offers), param.tolist()) == (2, [0.25, 0.25])


def test_a_task_that_no_back_end_takes_is_refused_before_anything_moves():
    params = [nn.Parameter(torch.ones(2)), SPACES["sphere"].parameter()]
    optimizer = rt.optim.RiemannianSGD(params)
    optimizer.backends = [NumpyBackend()]
    with pytest.raises(ValueError, match="no back end takes parameter 1"):
        step_with(optimizer, params, list(map(torch.ones_like, params)))
    assert params[0].tolist() == [1, 1]


def test_a_kernel_for_a_manifold_of_the_user():
    start, results = Shell(3.0).random(40, 5, dtype=torch.float64).detach(), []
    dense = torch.randn(3, 40, 5, dtype=torch.float64)
    for manifold, fused in ((ShellWithKernel(3.0), True), (Shell(3.0), None)):
        results.append(param := rt.ManifoldParameter(start.clone(), manifold))
        optimizer = rt.optim.RiemannianAdam([param], lr=0.1, fused=fused)
        for gradient in (*dense, sparse_rows([5, 2, 5], dense[0, :3], start.shape)):
            step_with(optimizer, [param], [gradient])
    assert_close(*results)
    with pytest.raises(ValueError, match="there is none for Adam on Shell"):
        step_with(rt.optim.RiemannianAdam([param], fused=True), [param], dense[:1])


def test_a_kernel_is_registered_for_classes():
    with pytest.raises(TypeError, match="manifold classes"):
        register_kernel(Shell(1.0))
