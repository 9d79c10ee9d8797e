"""Convert manifolds to a list of plain records, and back.

A record refers to its parts, such as a product's factors, by their indices in the list, which are below its own.
Reading builds only the built-in classes, through their constructors. Any other manifold must be in the model.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from riemtorch import manifolds
from riemtorch.manifolds import Manifold, ProductManifold, Reshaped, Scaled, Sphere
from riemtorch.manifolds.internals.tunable import Tunable
from riemtorch.tensors import shards

Record = dict[str, Any]
_KINDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (*(getattr(manifolds, name) for name in manifolds.__all__), Reshaped)
    if isinstance(kind, type) and issubclass(kind, Manifold) and kind is not Manifold
}
_DTYPES = {
    name: getattr(torch, name)
    for name in ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
}


class Writer:
    """Collects the records of manifolds."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.indices: dict[Manifold, int] = {}

    def add(self, manifold: Manifold) -> int:
        """Record a manifold and return its index. An object gets one record, so that what is shared stays shared."""
        if manifold not in self.indices:
            record: Record = {"type": _type_name(manifold), "settings": _settings(manifold)}
            if parts := _parts(manifold):
                record["parts"] = [self.add(part) for part in parts]
            if (projector := _projector(manifold)) is not None:
                record["projector"] = _write_tensor(projector)
            if learned := _learned(manifold):
                record["learned"] = {
                    name: _write_tensor(param) | {"requires_grad": param.requires_grad}
                    for name, param in learned.items()
                }
            if isinstance(manifold, Tunable) and manifold._fixed is None and _is_built_in(manifold):
                record["initial"] = manifold._initial
            self.indices[manifold] = len(self.records)
            self.records.append(record)
        return self.indices[manifold]


class Reader:
    """Finds or builds each record's manifold. It prefers the model's own, since `forward` may use that object."""

    def __init__(self, records: list[Any]) -> None:
        for index, record in enumerate(records):
            require(record, f"manifold {index}", type=str, settings=dict)
            optional = {"parts": list, "projector": dict, "learned": dict, "initial": float | int | list}
            require(record, f"manifold {index}", **{key: optional[key] for key in optional if key in record})
            if unknown := record.keys() - optional.keys() - {"type", "settings"}:
                raise ValueError(f"manifold {index} has the unknown entries {sorted(unknown)}")
            for part in record.get("parts", ()):
                require_index(part, index, f"a part of manifold {index}")
        self.records: list[Record] = records
        self.found: dict[int, Manifold] = {}
        self.before: list[tuple[nn.Parameter, Tensor]] = []
        self.ready: set[int] = set()

    def offer(self, index: int, manifold: Manifold) -> bool:
        """Use a manifold of the model for this record if they agree, learned values apart. Return whether they do."""
        trial = dict(self.found)
        if fits := self._fits(index, manifold, trial):
            self.found = trial
        return fits

    def get(self, index: int, device: torch.device) -> Manifold:
        """Return a record's manifold with its saved values loaded. A newly built one keeps those on `device`."""
        if index not in self.ready:
            record = self.records[index]
            parts = [self.get(part, device) for part in record.get("parts", ())]
            is_new = index not in self.found
            if is_new:
                self.found[index] = _build(record, parts)
            self._load(self.found[index], record, device if is_new else None)
            self.ready.add(index)
        return self.found[index]

    def undo(self) -> None:
        """Restore the learned values that the model's manifolds had before."""
        for param, value in reversed(self.before):
            param.detach().copy_(value)

    def summary(self, index: int) -> str:
        record = self.records[index]
        settings = [f"{name}={value!r}" for name, value in record["settings"].items()]
        return f"{record['type']}({', '.join([*map(self.summary, record.get('parts', ())), *settings])})"

    def _fits(self, index: int, manifold: Manifold, found: dict[int, Manifold]) -> bool:
        record, parts = self.records[index], _parts(manifold)
        if (record["type"], record["settings"]) != (_type_name(manifold), _settings(manifold)):
            return False
        if not _same_subspace(record.get("projector"), _projector(manifold)):
            return False
        # Learned manifolds must match records one to one, or the model would share them differently.
        if manifold.learnable and any((at == index) != (other is manifold) for at, other in found.items()):
            return False
        found.setdefault(index, manifold)
        indices = record.get("parts", ())
        return len(indices) == len(parts) and all(
            self._fits(at, part, found) for at, part in zip(indices, parts, strict=True)
        )

    def _load(self, manifold: Manifold, record: Record, device: torch.device | None) -> None:
        learned, saved = _learned(manifold), record.get("learned", {})
        if learned.keys() != saved.keys():
            raise ValueError(f"{manifold!r} learns {list(learned)}, but the data holds {list(saved)}")
        for name, param in learned.items():
            value = _read_tensor(saved[name])
            require(saved[name], f"the learned {name}", requires_grad=bool)
            if value.shape != param.shape or value.is_complex() != param.is_complex():
                raise ValueError(f"the saved {name} of {manifold!r} has another shape or kind of number")
            if device is not None:
                # The meta device would lose the value.
                param.data = value if device.type == "meta" else value.to(device)
                param.requires_grad_(saved[name]["requires_grad"])
            elif param.is_meta or shards.is_sharded(param):
                raise ValueError(
                    f"the {name} of {manifold!r} is sharded or on the meta device, so it cannot be set"
                )
            else:
                self.before.append((param, param.detach().clone()))
                param.detach().copy_(value)


def require(entry: Any, what: str, /, **kinds: Any) -> None:
    """Raise `ValueError` unless `entry` is a dict with these keys, whose values have these types."""
    if not isinstance(entry, dict):
        raise ValueError(f"{what} must be a dict; got {entry!r:.60}")
    for key, kind in kinds.items():
        if key not in entry:
            raise ValueError(f"{what} lacks {key!r}")
        if not isinstance(entry[key], kind):
            raise ValueError(f"{key!r} of {what} must be of type {getattr(kind, '__name__', kind)}")


def require_index(index: Any, count: int, what: str) -> None:
    if type(index) is not int or not 0 <= index < count:
        raise ValueError(f"{what} refers to manifold {index!r}, but there are {count} to choose from")


def _is_built_in(manifold: Manifold) -> bool:
    return _KINDS.get(type(manifold).__name__) is type(manifold)


def _type_name(manifold: Manifold) -> str:
    return ("" if _is_built_in(manifold) else "own:") + type(manifold).__name__


def _parts(manifold: Any) -> list[Manifold]:
    if not _is_built_in(manifold):
        return []
    if isinstance(manifold, ProductManifold):
        return list(manifold.manifolds)
    return [manifold.base] if isinstance(manifold, Scaled | Reshaped) else []


def _learned(manifold: Manifold) -> dict[str, nn.Parameter]:
    return dict(manifold.named_parameters(recurse=not _parts(manifold)))


def _projector(manifold: Manifold) -> Tensor | None:
    return manifold.projector if isinstance(manifold, Sphere) else None


def _settings(manifold: Any) -> dict[str, Any]:
    """Return the constructor's arguments for a built-in manifold, and for any other its plain `settings`."""
    if not _is_built_in(manifold):
        values = {name: _setting(manifold, name) for name in manifold.settings}
        return {name: value for name, value in values.items() if type(value) in (bool, int, float, str)}
    if isinstance(manifold, ProductManifold):
        return {"shapes": _plain(manifold.shapes)}
    arguments = list(inspect.signature(type(manifold).__init__).parameters)
    names = arguments[2:] if isinstance(manifold, Reshaped) else manifold.settings
    values = {name.removesuffix("_name"): _setting(manifold, name) for name in names}  # Siegel's metric_name
    if isinstance(manifold, Tunable) and manifold._fixed is None:
        del values[manifold.symbol]
        values["learnable"] = True
    return {name: _plain(value) for name, value in values.items() if name in arguments}


def _setting(manifold: Manifold, name: str) -> Any:
    return manifold.setting(name) if isinstance(manifold, Tunable) else getattr(manifold, name)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, str) else value.item() if hasattr(value, "item") else value


def _build(record: Record, parts: list[Manifold]) -> Manifold:
    name, settings = record["type"], record["settings"]
    if name.startswith("own:"):
        raise ValueError(
            f"{name[4:]} is not one of riemtorch's manifolds, so data cannot build it: give the model "
            "that constraint yourself, as it was when saved, and then restore the rest"
        )
    if name not in _KINDS:
        raise ValueError(f"there is no manifold {name!r}; it may be one of a newer riemtorch")
    kind = _KINDS[name]
    try:
        with torch.device("cpu"):
            if issubclass(kind, ProductManifold):
                manifold = kind(*zip(parts, map(tuple, settings["shapes"]), strict=True))
            else:
                start = {kind.symbol: record["initial"]} if settings.get("learnable") else {}
                manifold = kind(*parts, **settings, **start)
        if kind is Reshaped:
            _check_view(manifold)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"the record of {name} is malformed: {error}") from None
    # A missing setting must not pass for its default.
    if _settings(manifold) != settings or _parts(manifold) != parts:
        raise ValueError(f"the record of {name} is malformed: it has {settings}, but builds {manifold!r}")
    if "projector" in record:
        _set_projector(manifold, _read_tensor(record["projector"]))
    return manifold


def _check_view(view: Reshaped) -> None:
    """Validate a `Reshaped` that was built from data, since its constructor checks nothing."""
    if type(view.blocks) is not int or view.blocks < 1 or view.transposed not in (False, True):
        raise ValueError("blocks must be a positive integer, and transposed true or false")
    view._store(view._view(torch.empty(view.outer, device="meta")))


def _set_projector(sphere: Manifold, projector: Tensor) -> None:
    """Install a sphere's saved projector. The constructor would compute it again, with other rounding errors."""
    if not isinstance(sphere, Sphere) or projector.ndim != 2 or projector.shape != projector.mT.shape:
        raise ValueError("a projector must be a square matrix, and belong to a Sphere")
    wide = projector.to(torch.complex128)
    if not torch.allclose(wide @ wide.mH, wide, atol=_rounding(projector)) or wide.trace().real < 0.5:
        raise ValueError("the saved matrix of a Sphere is no projector onto a subspace")
    sphere.projector = sphere._given_projector = projector
    sphere.allows_real = not projector.is_complex()


def _same_subspace(saved: Any, projector: Tensor | None) -> bool:
    if saved is None or projector is None:
        return saved is projector
    theirs = _read_tensor(saved)
    if projector.is_meta or theirs.shape != projector.shape:
        return False
    return bool(((theirs - projector.cpu()).abs() <= max(_rounding(theirs), _rounding(projector))).all())


def _rounding(tensor: Tensor) -> float:
    """Return the tolerance for comparing projectors. It allows for a tensor that was cast up from float32."""
    return max(1e-4, 4 * torch.finfo(tensor.dtype).eps)


def _write_tensor(tensor: Tensor) -> Record:
    """Return a tensor as plain data. JSON holds a float64 exactly, and so every narrower float."""
    if tensor.is_meta:
        raise ValueError(
            "a manifold's own tensor is on the meta device; call to_empty and initialise it first"
        )
    values = shards.whole(tensor).detach().cpu()
    if not values.isfinite().all():
        raise ValueError("a manifold's own tensor holds NaN or infinity")
    real = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return {"dtype": str(values.dtype).removeprefix("torch."), "values": real.tolist()}


def _read_tensor(record: Any) -> Tensor:
    require(record, "a tensor", dtype=str, values=list | float | int)
    if (dtype := _DTYPES.get(record["dtype"])) is None:
        raise ValueError(f"a tensor's dtype must be one of {list(_DTYPES)}; got {record['dtype']!r}")
    try:
        values = torch.tensor(record["values"], dtype=torch.float64, device="cpu")
        values = (torch.view_as_complex(values) if dtype.is_complex else values).to(dtype)
    except (OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"a tensor's values are malformed: {error}") from None
    if not values.isfinite().all():
        raise ValueError("a tensor holds NaN or infinity")
    return values
