"""What a release of torch that drops a private name does to the package."""

import inspect
import re

import pytest
import torch
from torch import nn

import riemtorch as rt
from riemtorch import torch_private
from riemtorch.torch_private import lookup, parameters, substitutes
from tests.support.processes import run_script

IMPORT_WITHOUT = """
import pkgutil, sys, pytest, torch

class Hidden:
    def __get__(self, *_):
        raise AttributeError

with pytest.MonkeyPatch.context() as patch:
    for owner, _, name in (path.rpartition(".") for path in sys.argv[1:]):
        if owner == "torch.Tensor":  # whose methods are inherited from a C class
            patch.setattr(torch.Tensor, name, Hidden())
        else:
            patch.delattr(pkgutil.resolve_name(owner), name)
    import riemtorch as rt
"""
WITHOUT_ANY = """
assert rt.linalg.sym(torch.tensor([[0.0, 2], [0, 0]])).tolist() == [[0, 1], [1, 0]]
with pytest.raises(RuntimeError, match="needs torch.Tensor._make_subclass for .*ManifoldParameter"):
    rt.ManifoldParameter(torch.ones(1), rt.Euclidean())
"""
WITHOUT_SOME = """
layer = rt.constrain(torch.nn.Linear(3, 2), "weight", rt.Sphere())
before = layer.weight.detach().clone()
layer(torch.ones(3)).sum().backward()
rt.optim.RiemannianSGD(layer.parameters(), lr=0.1, fused=False).step()
assert not torch.equal(layer.weight, before) and torch.allclose(layer.weight.norm(dim=1), torch.ones(2))
assert "torch._C.DisableTorchFunctionSubclass" in rt.torch_private.lookup.MISSING_PATHS
ours, theirs = ([torch.ones(n, requires_grad=True) for n in (2, 2, 3)] for _ in range(2))
for params, kind, clip in (
    (ours, rt.optim.RiemannianAdam, rt.optim.clip_grad_norm_),
    (theirs, torch.optim.Adam, torch.nn.utils.clip_grad_norm_),
):
    optimizer = kind(params, lr=0.1, fused=False)
    for scale in (0.01, 5.0):
        for param in params:
            param.grad = scale * param.detach().cumsum(0)
        clip(params, 1.0)
        optimizer.step()
torch.testing.assert_close(ours, theirs)
optimizer = rt.optim.KFAC(layer)
with pytest.raises(RuntimeError, match="needs torch.* for KFAC"):
    layer(torch.ones(4, 3)).sum().backward()
"""


@pytest.mark.parametrize(
    ("features", "use"),
    [(".*", WITHOUT_ANY), ("KFAC|sparse gradients|speed|compile=True", WITHOUT_SOME)],
    ids=["all", "some"],
)
def test_a_missing_name_breaks_only_the_feature_that_needs_it(features, use):
    source = inspect.getsource(torch_private) + inspect.getsource(parameters)
    paths = re.findall(rf'find\(\s*"(torch[\w.]+)",\s*"(?:{features})"', source)
    assert len(paths) > 5
    run_script(IMPORT_WITHOUT + use, *paths)


def test_this_torch_has_every_private_name():
    assert not lookup.MISSING_PATHS


def test_substitutes_agree_with_the_private_functions():
    x, seen = torch.randn(3, requires_grad=True), []
    x.register_hook(lambda g: seen.append(substitutes.is_legacy_batched(g)))
    torch.autograd.grad(x.sin(), x, torch.eye(3), is_grads_batched=True)
    assert seen == [True] and not any(map(substitutes.is_legacy_batched, (x, x.to_sparse())))
    for backend in ("cuda", "mkldnn"):
        assert substitutes.precision_of(backend, "matmul") == torch_private._precision_of(backend, "matmul")
    a, b = ([torch.arange(2.0), torch.arange(3.0)] for _ in range(2))
    substitutes.foreach_add_(a, a), torch_private.foreach_add_(b, b)
    torch.testing.assert_close(substitutes.foreach_norm(a), list(torch_private.foreach_norm(b)))


def test_a_function_that_cannot_be_wrapped_is_named(monkeypatch):
    monkeypatch.setattr(lookup, "MISSING_PATHS", [])  # another test reads the real list
    with pytest.raises(RuntimeError, match=r"needs torch\.nn\.Module\._gone for casts"):
        lookup.wrap_once("torch.nn.Module._gone", "casts", lambda function: function)


def test_a_load_that_fails_midway_leaves_the_constraint():
    def refuse(*_):
        raise OSError

    layer = rt.constrain(nn.Linear(3, 2), "weight", sphere := rt.Sphere())
    layer.register_load_state_dict_pre_hook(refuse)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        with pytest.raises(OSError):
            layer.load_state_dict(layer.state_dict())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert rt.manifold_of(next(layer.parameters())) is sphere
