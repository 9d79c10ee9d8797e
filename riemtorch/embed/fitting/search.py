"""The spaces that `--manifold auto` tries."""

from riemtorch.embed.spaces import SpaceFactor


def candidates(dim: int) -> list[tuple[SpaceFactor, ...]]:
    """Return the three lone spaces, and products of the kinds that Gu et al. (2019) found to matter."""
    kinds = (
        "lorentz",
        "euclidean",
        "sphere",
        "lorentz lorentz",
        "lorentz sphere",
        "sphere sphere",
        "lorentz lorentz sphere",
    )
    return [
        tuple(SpaceFactor(kind, (dim + i) // len(product)) for i, kind in enumerate(product))
        for product in map(str.split, kinds)
        if len(product) == 1 or dim >= 2 * len(product)  # a factor of one dimension has no curvature
    ]
