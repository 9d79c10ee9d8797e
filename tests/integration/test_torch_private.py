"""What a release of torch that drops a private name does to the package."""

import inspect
import re
import subprocess
import sys

import pytest
import torch
from torch import nn

import riemtorch as rt
from riemtorch import torch_private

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
optimizer = rt.optim.KFAC(layer)
with pytest.raises(RuntimeError, match="needs torch.* for KFAC"):
    layer(torch.ones(4, 3)).sum().backward()
"""


@pytest.mark.parametrize(
    ("features", "use"),
    [(".*", WITHOUT_ANY), ("KFAC|sparse gradients|gradient clipping|compile=True", WITHOUT_SOME)],
    ids=["all", "some"],
)
def test_a_missing_name_breaks_only_the_feature_that_needs_it(features, use):
    paths = re.findall(rf'_find\(\s*"(torch[\w.]+)",\s*"(?:{features})"', inspect.getsource(torch_private))
    assert len(paths) > 5
    done = subprocess.run(
        [sys.executable, "-c", IMPORT_WITHOUT + use, *paths], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_this_torch_has_every_private_name():
    assert not [x.message for x in vars(torch_private).values() if isinstance(x, torch_private._Missing)]


def test_a_function_that_cannot_be_wrapped_is_named():
    with pytest.raises(RuntimeError, match=r"needs torch\.nn\.Module\._gone for casts"):
        torch_private._wrap_once("torch.nn.Module._gone", "casts", lambda function: function)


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
