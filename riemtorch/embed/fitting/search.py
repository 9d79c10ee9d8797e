"""The spaces that `--manifold auto` tries."""

from riemtorch.embed.spaces import Factor


def candidates(dim: int) -> list[tuple[Factor, ...]]:
    """Return the three lone spaces, and the products of halves that Gu et al. (2019) found to matter."""
    spaces: list[tuple[Factor, ...]] = [(Factor(kind, dim),) for kind in ("lorentz", "euclidean", "sphere")]
    if dim >= 4:  # a factor of one dimension has no curvature
        pairs = (("lorentz", "lorentz"), ("lorentz", "sphere"), ("sphere", "sphere"))
        spaces += [(Factor(a, dim - dim // 2), Factor(b, dim // 2)) for a, b in pairs]
    return spaces
