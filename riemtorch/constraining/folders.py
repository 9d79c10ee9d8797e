"""Keep a model's constraints in the folder that `save_pretrained` writes. It imports neither transformers nor peft."""

import json
import os
import uuid
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from riemtorch.constraining.description import describe, restore
from riemtorch.constraining.names import join, unwrapped_modules

FILE_NAME = "riemtorch_constraints.json"
# peft's own files leave out an adapter's name, so that it can be loaded under another.
_ADAPTER = "{adapter}"


def save_constraints(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write `constraints(model)` to `riemtorch_constraints.json`, beside the files of `save_pretrained(folder)`.

    A peft model gets one file for each adapter, where peft puts that adapter: in a subfolder of its name,
    unless it is "default".

    Args:
        model: The constrained model.
        folder: The folder to write to. It is made if it is missing.

    Examples:
        >>> layer = rt.constrain(torch.nn.Linear(3, 2), "weight", rt.Sphere())
        >>> rt.save_constraints(layer, "checkpoint")
        >>> import os
        >>> os.listdir("checkpoint")
        ['riemtorch_constraints.json']
    """
    modules = unwrapped_modules(model)
    _refuse_file(folder)
    adapters = _adapters(modules[""])
    if not adapters:
        files = {Path(folder): describe(model, str)}
    elif _is_peft_model(modules[""]):
        files = {
            Path(folder, "" if name == "default" else name): describe(
                model, partial(_saved_name, modules, name)
            )
            for name in adapters
        }
    else:  # transformers saves the active adapter alone
        files = {Path(folder): describe(model, partial(_saved_name, modules, _active(modules[""])))}
    for place, data in files.items():
        _write(place / FILE_NAME, json.dumps(data, indent=1, allow_nan=False))


def load_constraints(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    adapter_name: str | None = None,
    project: bool = False,
) -> nn.Module:
    """Restore what `save_constraints` wrote, on a model that was loaded from the same folder, and return `model`.

    Args:
        model: The result of `from_pretrained`, before its optimizer is made.
        folder: The local folder that holds the weights' file.
        adapter_name: The name under which peft loaded the adapter. None means the active one.
        project: Whether to project weights that are far from their manifolds, which are otherwise refused.

    Examples:
        >>> trained = rt.constrain(torch.nn.Linear(3, 2), "weight", rt.Sphere())
        >>> rt.save_constraints(trained, "checkpoint")
        >>> layer = torch.nn.Linear(3, 2)
        >>> _ = layer.load_state_dict(trained.state_dict())
        >>> rt.manifold_of(rt.load_constraints(layer, "checkpoint").weight)
        Sphere(retraction='normalize')
    """
    path, root = Path(folder, FILE_NAME), unwrapped_modules(model)[""]
    _refuse_file(folder)
    if not path.is_file():
        raise FileNotFoundError(
            f"there is no {path}: save_pretrained does not write it, so call save_constraints as well. "
            "Give a local folder, and for a named adapter its subfolder"
        )
    try:
        data = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    adapters = _adapters(root)
    if adapter_name is not None and adapter_name not in adapters:
        raise ValueError(f"the model has no adapter {adapter_name!r}; it has {adapters}")
    adapter = adapter_name or (_active(root) if adapters else None)

    def model_name(saved: str) -> str:
        if _ADAPTER in saved and adapter is None:
            raise ValueError(f"{path} belongs to a peft adapter: load that into the model first")
        return _prefix(root) + saved.replace(_ADAPTER, adapter or "")

    # An adapter's file lacks the base model's weights, so those are projected as they were before training.
    restore(model, data, model_name, lambda saved: not project and (adapter is None or _ADAPTER in saved))
    return model


def _refuse_file(folder: str | os.PathLike[str]) -> None:
    path = Path(folder)
    if not path.is_dir() and (path.exists() or path.suffix == ".json"):
        raise NotADirectoryError(
            f"give a folder, not the file {path}: the file in it is always named {FILE_NAME}"
        )


def _adapters(model: nn.Module) -> list[str]:
    return list(getattr(model, "peft_config", ()))


def _is_peft_model(model: nn.Module) -> bool:
    """Return whether it is a PeftModel, as opposed to a transformers model with adapters added in place."""
    return hasattr(model, "get_base_model") and hasattr(model, "peft_config")


def _prefix(model: nn.Module) -> str:
    """Return the prefix of a PeftModel's names. It is empty for prompt learning, whose weights lie outside it."""
    return "base_model.model." if _is_peft_model(model) and not hasattr(model, "prompt_encoder") else ""


def _active(model: Any) -> str:
    names = _adapters(model)
    if len(names) > 1:
        names = model.active_adapters if _is_peft_model(model) else model.active_adapters()
    if len(names) != 1:
        raise ValueError(f"the adapters {names} are all active: activate one, or give adapter_name to load")
    return names[0]


def _saved_name(modules: dict[str, nn.Module], adapter: str, name: str) -> str | None:
    """Return the name to save in an adapter's file, or None for a part that belongs to another adapter."""
    root, words = modules[""], name.split(".")
    adapters = _adapters(root)
    for index, word in enumerate(words):
        # A learned manifold is named after its weight, which in a ParameterDict is named after the adapter.
        key = word if word in adapters else word.removesuffix("_manifold")
        if key in adapters and isinstance(modules[join(*words[:index])], nn.ModuleDict | nn.ParameterDict):
            if key != adapter:
                return None
            name = join(*words[:index], _ADAPTER + word.removeprefix(key), *words[index + 1 :])
            break
    return name.removeprefix(_prefix(root))


def _write(path: Path, text: str) -> None:
    """Write a file atomically: an interrupted call leaves the old one, and several processes may call at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(text + "\n", encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
