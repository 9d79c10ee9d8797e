"""The nodes nearest to a node."""

from typing import NamedTuple

import numpy as np

from riemtorch.embed.checks import checked_geometry
from riemtorch.embed.errors import require_whole
from riemtorch.embed.model import Embedding
from riemtorch.embed.names import row_of


class Neighbor(NamedTuple):
    name: str
    distance: float


def neighbors(embedding: Embedding, name: str, k: int = 10) -> list[Neighbor]:
    """Return the nodes nearest to a node, as (name, distance) pairs, nearest first. Ties keep the model's order.

    Args:
        embedding: The model, on whose manifold distances are measured.
        name: The node, which is itself left out.
        k: The most nodes to return.

    Examples:
        >>> import numpy as np
        >>> from riemtorch import embed
        >>> model = embed.Embedding(["a", "b", "c"], np.array([[0.0], [3.0], [1.0]]), "euclidean")
        >>> embed.neighbors(model, "a", k=1)
        [Neighbor(name='c', distance=1.0)]
    """
    require_whole("k", k, 1)
    geometry = checked_geometry(embedding)
    row = row_of(embedding.names, name)
    distances = geometry.from_rows([row])[0]
    order = np.argsort(distances, kind="stable")
    return [Neighbor(embedding.names[other], float(distances[other])) for other in order[order != row][:k]]
