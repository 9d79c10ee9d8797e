"""Find a model's parts by name."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher
from fnmatch import fnmatchcase

from torch import nn

from riemtorch.tensors.protocol import is_manifold
from riemtorch.torch_private import WRAPPED_NAMES


def join(*names: str) -> str:
    return ".".join(filter(None, names))


def unwrapped_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules by the names that they have without DDP, `torch.compile` and activation checkpointing.

    A manifold is listed, but not its submodules.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"give the nn.Module that holds the parameters; got {type(model).__name__}")
    found: dict[str, nn.Module] = {}
    names: dict[str, str] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        parent, _, own = path.rpartition(".")
        if not path:
            names[path] = ""
        elif parent not in names or is_manifold(owner := model.get_submodule(parent)):
            continue
        elif own in WRAPPED_NAMES or isinstance(owner, nn.DataParallel | nn.parallel.DistributedDataParallel):
            names[path] = names[parent]
        else:
            names[path] = join(names[parent], own)
        found[names[path]] = module
    return found


def weights_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters, except those of manifolds, by their unwrapped names. A tied one has several names."""
    return {
        join(path, name): param
        for path, module in unwrapped_modules(model).items()
        if not is_manifold(module)
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False)
    }


def matching(model: nn.Module, pattern: str) -> dict[str, nn.Parameter]:
    """Return the parameter of this name, or else those that match it as a glob. A tied one is listed once."""
    if not isinstance(pattern, str):
        raise TypeError(f"name must be a parameter's name, or a glob such as '*.weight'; got {pattern!r}")
    weights, wrapped = weights_of(model), dict(model.named_parameters(remove_duplicate=False))
    if pattern in (every := weights | wrapped):
        return {pattern: every[pattern]}
    candidates = set(weights.values())
    found: dict[nn.Parameter, str] = {}
    for name, param in every.items():
        if param in candidates and fnmatchcase(name, pattern):
            found.setdefault(param, name)
    if not found:
        raise ValueError(
            f"no parameter of {type(model).__name__} matches {pattern!r}; {nearest(pattern, weights)}"
        )
    return {name: param for param, name in found.items()}


def nearest(wanted: str, names: Iterable[str]) -> str:
    """Return a clause for an error message that suggests similar names.

    Names are compared word by word, since a glob leaves out most of a name.
    """
    words = [word for word in re.split(r"[.*?]", wanted.lower()) if word]

    def likeness(name: str) -> tuple[float, float]:
        parts = name.lower().split(".")
        by_word = sum(max(SequenceMatcher(None, word, part).ratio() for part in parts) for word in words)
        return by_word, SequenceMatcher(None, wanted, name).ratio()

    best = sorted(names, key=likeness, reverse=True)[:3]
    return f"the nearest names are {', '.join(map(repr, best))}" if best else "there is none"
