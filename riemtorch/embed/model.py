"""An embedding, and the file that holds it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from riemtorch.embed.errors import InputError
from riemtorch.embed.io.files import PathLike, replacing
from riemtorch.embed.spaces import SPACES, factors_of, parts_of
from riemtorch.manifolds.internals.arguments import is_whole_number

FORMAT_VERSION = 2
_OPTIONAL_ARRAYS = ("edges", "held_out", "scales", "lengths")


@dataclass(frozen=True, eq=False)
class Embedding:
    """A trained model: a point for each named node, and how it was trained.

    Examples:
        >>> import numpy as np
        >>> from riemtorch import embed
        >>> model = embed.Embedding(["cat", "mammal"], np.array([[0.5, 0.0], [0.0, 0.0]]), "poincare")
        >>> model.save("model.npz")
        >>> embed.Embedding.load("model.npz").names
        ['cat', 'mammal']
    """

    names: list[str]
    """The nodes' names."""
    points: np.ndarray
    """A row for each name. On "lorentz" the curvature is -1 and the time coordinate comes first."""
    manifold: str = "lorentz"
    """One space, or a product such as "lorentz:5,sphere:5" whose factors lie side by side in `points`."""
    edges: np.ndarray | None = None
    """The (child, parent) rows of the direct edges that it was trained on, if they are known."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """How it was trained, as plain data."""
    held_out: np.ndarray | None = None
    """The rows of the edges that were kept from training, if any."""
    scales: np.ndarray | None = None
    """One for each factor of `manifold`: the distance is sqrt(Σ (scale · the factor's distance)²)."""
    lengths: np.ndarray | None = None
    """The length of each of `edges`, if their weights were read as lengths."""

    @property
    def objective(self) -> str:
        """What it was trained for: "rank", "distortion" or "links"."""
        return self.settings.get("objective", "rank")

    @property
    def kind(self) -> dict[str, Any]:
        """The arguments of the `Graph` that it was trained on."""
        return {
            "closure": self.settings.get("closure", True),
            "undirected": self.settings.get("undirected", False) or self.objective != "rank",
        }

    def all_edges(self) -> np.ndarray | None:
        """Return the edges that it was trained on and the held-out ones, or None if it records none."""
        if self.edges is None or self.held_out is None:
            return self.edges
        return np.concatenate([self.edges, self.held_out])

    def factor(self, number: int) -> "Embedding":
        """Return the model on one factor of its product alone, with that factor's scale.

        Args:
            number: The factor's place in `manifold`, counted from 1.
        """
        count = self.manifold.count(",") + 1
        if not is_whole_number(number) or not 1 <= number <= count:
            raise InputError(
                f"--factor is {number!r}, but the model is on {self.manifold}: "
                + (f"give a number from 1 to {count}" if count > 1 else "leave it out")
            )
        if count == 1:
            return self
        factors, place = factors_of(self.manifold), number - 1
        points = parts_of(np.asarray(self.points), factors)[place]
        scales = None if self.scales is None else self.scales[place : place + 1]
        return replace(self, points=points, manifold=factors[place].kind, scales=scales)

    def save(self, path: PathLike) -> None:
        """Write an .npz that loads without pickle. An earlier file stays whole until this one is complete."""
        if cut := [name for name in self.names if name.endswith("\0")]:
            raise InputError(
                f"the name {cut[0]!r} ends with a NUL character, which the file cannot hold: rename it"
            )
        # Older releases read only version 1, and would ignore scales and lengths.
        is_plain = self.manifold in SPACES and self.scales is None and self.lengths is None
        arrays: dict[str, Any] = {
            "names": np.array(self.names, dtype=str),
            "points": self.points,
            "manifold": self.manifold,
            "format_version": 1 if is_plain else FORMAT_VERSION,
            "settings": json.dumps(dict(self.settings), sort_keys=True),
        }
        arrays |= {name: array for name in _OPTIONAL_ARRAYS if (array := getattr(self, name)) is not None}
        with replacing(path) as file:
            np.savez_compressed(file, **arrays)

    @classmethod
    def load(cls, path: PathLike) -> "Embedding":
        """Read the .npz that `save` or `riemtorch embed` wrote at `path`."""
        try:
            with np.load(path, allow_pickle=False) as stored:
                arrays = dict(stored)
            version = int(arrays.get("format_version", 0))
            settings = json.loads(str(arrays.get("settings", "{}"))) if version <= FORMAT_VERSION else {}
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror or error}") from None
        except Exception:  # a damaged archive can raise nearly anything
            raise InputError(f"{path} is damaged, or is not an .npz written by `riemtorch embed`") from None
        if version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format_version {version}, and this release reads up to {FORMAT_VERSION}: "
                "upgrade riemtorch"
            )
        if missing := {"names", "points", "manifold", "format_version"} - set(arrays):
            raise InputError(f"{path} is not a riemtorch embedding: it lacks {', '.join(sorted(missing))}")
        try:
            factors_of(manifold := str(arrays["manifold"]), dim=1)
        except InputError:
            raise InputError(f"{path} is on the unknown manifold {manifold!r}") from None
        optional = {name: arrays.get(name) for name in _OPTIONAL_ARRAYS}
        return cls(arrays["names"].tolist(), arrays["points"], manifold, settings=settings, **optional)
