"""Keep an unfinished run, so that it can be continued exactly."""

import hashlib
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from riemtorch.embed.errors import InputError
from riemtorch.embed.fitting.option_checks import spaces_to_try
from riemtorch.embed.graphs.graph import Graph
from riemtorch.embed.io.files import PathLike, check_output, replacing
from riemtorch.embed.spaces import name_of

FORMAT_VERSION = 2
_AFRESH = "leave out --resume to start afresh"


class Checkpoints:
    """One file, replaced at most every so many seconds, that belongs to one graph and its settings."""

    def __init__(self, path: PathLike, seconds: float, graph: Graph, settings: dict[str, Any]) -> None:
        if not seconds >= 0:
            raise InputError(f"--checkpoint-every is a number of seconds, 0 or more; got {seconds!r}")
        check_output(path, "the checkpoint")
        self.path, self._seconds, self._last = Path(path), seconds, time.monotonic()
        self._identity: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "graph": _digest(graph),
            "settings": settings,
        }

    def due(self) -> bool:
        return time.monotonic() - self._last >= self._seconds

    def save(self, state: dict[str, Any]) -> None:
        with replacing(self.path) as file:
            try:
                torch.save(self._identity | {"state": state}, file)
            except RuntimeError as error:  # how torch reports a full disk, or Ctrl-C, during a write
                raise error.__context__ or OSError(f"cannot write {self.path}: is the disk full?") from None
        self._last = time.monotonic()

    def load(self) -> dict[str, Any]:
        graph, settings, state = _read(self.path)
        for name in self._identity["settings"] | settings:
            if settings.get(name) != (value := self._identity["settings"].get(name)):
                raise InputError(
                    f"{self.path} is of a run with {name} {settings.get(name)!r}, not {value!r}: "
                    f"repeat that run's options, or {_AFRESH}"
                )
        if graph != self._identity["graph"]:
            raise InputError(f"{self.path} is of a run on other edges: give the same ones, or {_AFRESH}")
        return dict(state)


def space_to_resume(path: PathLike, manifold: str | None, dim: int | None) -> str | None:
    """Return `manifold`, or for "auto" the space that it chose in the run that left this checkpoint.

    Repeating the trials would take time, and on another machine they may favor another space.
    """
    if manifold != "auto" or not Path(path).exists():
        return manifold
    chosen = _read(path)[1]["manifold"]
    return chosen if chosen in map(name_of, spaces_to_try(manifold, dim, None)) else manifold


def _read(path: PathLike) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Return a checkpoint's digest of the graph, its settings and its state."""
    try:
        stored = torch.load(path, "cpu", weights_only=True)
        if stored["format_version"] <= FORMAT_VERSION:
            return stored["graph"], stored["settings"], stored["state"]
    except Exception:  # a damaged file can raise nearly anything in torch's reader
        raise InputError(f"{path} is damaged, or is no checkpoint of an embedding: {_AFRESH}") from None
    raise InputError(f"{path} was written by a newer release: upgrade riemtorch, or {_AFRESH}")


def _digest(graph: Graph) -> str:
    digest = hashlib.sha256("\0".join(graph.names).encode(errors="surrogatepass"))
    for array in (graph.targets.indptr, graph.targets.indices, graph.targets.data):
        digest.update(np.ascontiguousarray(array).data)
    if graph.lengths is not None:
        digest.update(graph.lengths.tobytes())
    return digest.hexdigest()
