"""An embedding, and the file that holds it."""

import os
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import numpy as np

from riemtorch.embed.edges import InputError

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Embedding:
    names: list[str]
    points: np.ndarray
    """One row a name. On "lorentz" the curvature is -1 and the time coordinate comes first."""
    manifold: str = "lorentz"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .npz that loads without pickle. An earlier file stays whole until this one is complete."""
        target = Path(path).resolve()
        draft = target.with_name(f".{uuid4().hex}.partial")
        try:
            with draft.open("wb") as file:
                names = np.array(self.names, dtype=str)
                np.savez(
                    file,
                    names=names,
                    points=self.points,
                    manifold=self.manifold,
                    format_version=FORMAT_VERSION,
                )
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Embedding":
        with np.load(path, allow_pickle=False) as stored:
            if missing := {"names", "points", "manifold", "format_version"} - set(stored):
                raise InputError(
                    f"{path} is not a riemtorch embedding: it lacks {', '.join(sorted(missing))}"
                )
            if (version := int(stored["format_version"])) > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format_version {version}, and this release reads up to {FORMAT_VERSION}: "
                    "upgrade riemtorch"
                )
            return cls(stored["names"].tolist(), stored["points"], str(stored["manifold"]))
