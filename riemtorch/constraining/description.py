"""Convert a model's constraints to plain data, and restore them from it."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import nn

from riemtorch.constraining.names import nearest, unwrapped_modules, weights_of
from riemtorch.constraining.records import Reader, Writer, require, require_index
from riemtorch.constraining.weights import (
    PreparedWeight,
    commit,
    embedding_layers,
    explained,
    prepare,
    refuse_ddp,
    require_ordinary,
)
from riemtorch.linalg.matrices import at_least_float32
from riemtorch.manifolds import Manifold
from riemtorch.manifolds.checks import ROUNDING
from riemtorch.tensors import manifold_of
from riemtorch.torch_private import own_modules

FORMAT, VERSION = "riemtorch.constraints", 1
Rename = Callable[[str], str | None]
"""From a name in the model to the one in the data, or to None for a part that the data leaves out."""


def constraints(model: nn.Module) -> dict[str, Any]:
    """Return which weight lies on which manifold, as plain data for JSON. `constrain(model, data)` restores it.

    The data holds the manifolds' learned values, and none of the weights' values.

    Args:
        model: The model. Wrappers such as DDP and `torch.compile` are left out of the names.

    Examples:
        >>> data = rt.constraints(rt.constrain(torch.nn.Linear(3, 2), "weight", rt.Sphere()))
        >>> data["weights"]
        {'weight': {'manifold': 0, 'shape': [2, 3]}}
        >>> rt.manifold_of(rt.constrain(torch.nn.Linear(3, 2), data).weight)
        Sphere(retraction='normalize')
    """
    return describe(model, str)


def describe(model: nn.Module, rename: Rename) -> dict[str, Any]:
    """Return the result of `constraints`, with each name passed through `rename`."""
    writer, weights, submodules = Writer(), {}, {}
    for name, weight in weights_of(model).items():
        if (manifold := manifold_of(weight)) is not None and (key := rename(name)):
            with explained(f"cannot describe the constraint of {name}"):
                weights[key] = {"manifold": writer.add(manifold), "shape": list(weight.shape)}
    modules = unwrapped_modules(model)
    for name, module in modules.items():
        if isinstance(module, Manifold) and (key := rename(name)):
            parent, _, own = name.rpartition(".")
            # Its position among its siblings decides the order of `model.parameters()`.
            position = list(own_modules(modules[parent])).index(own)
            with explained(f"cannot describe {name}"):
                submodules[key] = {"manifold": writer.add(module), "position": position}
    return {
        "format": FORMAT,
        "version": VERSION,
        "manifolds": writer.records,
        "weights": weights,
        "submodules": submodules,
    }


def restore(
    model: nn.Module,
    data: Any,
    rename: Callable[[str], str] = str,
    loaded: Callable[[str], bool] | None = None,
) -> None:
    """Apply saved constraints to a model. If any is refused, nothing changes.

    `rename` maps a name in the data to the one in the model. `loaded` tells, from a name in the data, whether the
    weight was loaded from the same checkpoint: such a weight is refused if it is far from its manifold, not
    projected.
    """
    with explained("cannot restore the constraints"):
        reader = _read(data)
        weights = {rename(name): entry for name, entry in data["weights"].items()}
        submodules = {rename(name): entry for name, entry in data["submodules"].items()}
        trained = {rename(name) for name in data["weights"] if loaded and loaded(name)}
        modules, params = unwrapped_modules(model), weights_of(model)
        missing = _missing_submodules(modules, submodules, reader)
        _match_weights(params, weights, reader)
        try:
            changes = _prepare(model, params, weights, reader, trained)
            device = next(iter(params.values()), torch.empty(0)).device
            manifolds = {name: reader.get(entry["manifold"], device) for name, entry in submodules.items()}
            if any(manifolds[name].learnable for name in missing):
                refuse_ddp(model)
        except BaseException:
            reader.undo()
            raise
    commit(model, changes)
    for name in sorted(missing, key=lambda name: submodules[name]["position"]):
        parent, _, own = name.rpartition(".")
        _insert(modules[parent], own, manifolds[name], submodules[name]["position"])


def _read(data: Any) -> Reader:
    """Validate the data, and return a reader of its manifolds."""
    if not isinstance(data, Mapping) or data.get("format") != FORMAT:
        raise ValueError(f"the data is not a result of riemtorch.constraints, whose 'format' is {FORMAT!r}")
    require(dict(data), "the data", version=int)
    if data["version"] != VERSION:
        advice = ": upgrade riemtorch" if data["version"] > VERSION else ""
        raise ValueError(f"the data has version {data['version']}, and this release reads {VERSION}{advice}")
    require(dict(data), "the data", manifolds=list, weights=dict, submodules=dict)
    for section, fields in (("weights", {"shape": list}), ("submodules", {"position": int})):
        for name, entry in data[section].items():
            if not isinstance(name, str) or not all(name.split(".")):
                raise ValueError(f"{name!r} in {section!r} is not a name")
            require(entry, f"the entry of {name}", manifold=int, **fields)
            require_index(entry["manifold"], len(data["manifolds"]), name)
    return Reader(data["manifolds"])


def _missing_submodules(modules: dict[str, nn.Module], entries: dict[str, Any], reader: Reader) -> list[str]:
    """Match the saved manifold submodules with the model's, and return the names of those that it lacks."""
    missing = []
    for name, entry in entries.items():
        parent, _, own = name.rpartition(".")
        if parent not in modules:
            raise ValueError(f"the model has no module {parent!r}; {nearest(parent, modules)}")
        owner, present = modules[parent], getattr(modules[parent], own, None)
        if not hasattr(owner, own) and not isinstance(owner, nn.Sequential | Manifold):
            missing.append(name)
        elif not isinstance(present, Manifold) or not reader.offer(entry["manifold"], present):
            raise ValueError(
                f"{name} was saved as {reader.summary(entry['manifold'])}, but the model's is {present!r:.200}. "
                "Build it with the same manifolds, shared in the same way"
            )
    return missing


def _match_weights(params: dict[str, nn.Parameter], entries: dict[str, Any], reader: Reader) -> None:
    """Check the saved weights against the model's, and offer the reader the manifolds that they already have."""
    first_names: dict[nn.Parameter, str] = {}
    for name, entry in entries.items():
        if name not in params:
            raise ValueError(f"the model has no parameter {name!r}; {nearest(name, params)}")
        weight = params[name]
        with explained(name):
            require_ordinary(weight)
        if list(weight.shape) != entry["shape"]:
            raise ValueError(
                f"{name} has shape {tuple(weight.shape)}, but was saved with {tuple(entry['shape'])}"
            )
        if entries[first := first_names.setdefault(weight, name)] != entry:
            raise ValueError(f"{name} is tied to {first}, but they were saved on separate manifolds")
        if (present := manifold_of(weight)) is not None:
            reader.offer(entry["manifold"], present)


def _prepare(
    model: nn.Module,
    params: dict[str, nn.Parameter],
    entries: dict[str, Any],
    reader: Reader,
    trained: Container[str],
) -> list[PreparedWeight]:
    tables, changes = embedding_layers(model), {}
    for name, entry in entries.items():
        if (weight := params[name]) in changes:
            continue
        with explained(name):
            manifold = reader.get(entry["manifold"], weight.device)
            changes[weight] = change = prepare(weight, manifold, tables, keep_points=True)
            if name in trained and change.points is not None:
                before, after = at_least_float32(weight.detach()), at_least_float32(change.points)
                if (after - before).norm() > ROUNDING * after.norm():
                    raise ValueError(
                        f"it is further from {manifold!r} than rounding explains, so these are not the weights "
                        "that were saved with the constraints. Load those first, or pass project=True"
                    )
    return list(changes.values())


def _insert(owner: nn.Module, name: str, manifold: Manifold, position: int) -> None:
    """Add a submodule at a given position among its siblings."""
    children = own_modules(owner)
    later = list(children)[position:]
    owner.add_module(name, manifold)
    for sibling in later:
        children[sibling] = children.pop(sibling)
