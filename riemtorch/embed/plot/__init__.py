"""A picture of an embedding."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from riemtorch.embed.errors import InputError, require_whole
from riemtorch.embed.io.files import PathLike, check_output, replacing
from riemtorch.embed.model import Embedding

LABELS = 40
MAX_NODES = 3000


class Plotted(NamedTuple):
    """What `plot` drew."""

    format: str
    nodes: int
    edges: int
    labels: list[str]
    """The names that got a label."""
    caption: str
    """The text under the picture, which says how it departs from the model."""
    warnings: list[str]


def plot(
    embedding: Embedding,
    path: PathLike,
    *,
    labels: int = LABELS,
    label: str | Sequence[str] = (),
    root: str | None = None,
    shrink: bool = True,
    max_nodes: int = MAX_NODES,
    factor: int | None = None,
) -> Plotted:
    """Draw the most important nodes and their edges. It needs matplotlib.

    Args:
        embedding: The model.
        path: The file to write, as PNG or SVG by its suffix.
        labels: The most nodes that get a label.
        label: The name, or names, to label first.
        root: A node whose subtree alone is drawn. In an undirected graph it is put in the centre.
        shrink: Whether hyperbolic distances from the centre are scaled by one factor, without which most trained
            points lie on the rim.
        max_nodes: The most nodes to draw.
        factor: The factor of a product to draw, counted from 1. By default it is the one that holds most of the
            squared distances.

    Examples:
        >>> import numpy as np
        >>> from riemtorch import embed
        >>> model = embed.Embedding(["cat", "mammal"], np.array([[0.5, 0.0], [0.0, 0.0]]), "poincare")
        >>> sorted(embed.plot(model, "model.svg").labels)
        ['cat', 'mammal']
    """
    format = chosen_format(path)
    require_whole("--labels", labels, 0)
    require_whole("--max-nodes", max_nodes, 1)
    check_output(path, "the output")
    try:
        from riemtorch.embed.plot.drawing import draw, lacking_glyphs
    except ImportError as error:
        raise InputError(f"drawing needs matplotlib ({error}): pip install 'riemtorch[plot]'") from error
    from riemtorch.embed.plot.scene import scene_of  # other commands need not load SciPy's clustering

    scene = scene_of(embedding, [label] if isinstance(label, str) else label, root, shrink, max_nodes, factor)
    with replacing(path) as file:
        labelled = draw(scene, file, format, labels)
    warnings = []
    if crowded := [name for name in scene.names[: scene.named] if name not in labelled]:
        warnings.append(f"there was no room to label {', '.join(map(repr, crowded))}: name fewer nodes")
    if format == "png" and (boxed := lacking_glyphs(labelled)):
        warnings.append(
            f"the font lacks characters of {len(boxed):,} of the labels, such as {boxed[0]!r}: "
            "write an .svg, which uses the viewer's fonts"
        )
    return Plotted(format, len(scene.names), len(scene.edges), labelled, " ".join(scene.notes), warnings)


def chosen_format(path: PathLike) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in (".png", ".svg"):
        raise InputError(f"the suffix of {path} names no format of picture: end it in .png or .svg")
    return suffix[1:]
