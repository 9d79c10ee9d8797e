"""The hierarchies that come with the package."""

from pathlib import Path

from riemtorch.embed.errors import InputError

DATASETS = {"mammals": "wordnet_mammals.tsv", "nouns": "wordnet_nouns.tsv.gz"}


def dataset_path(name: str) -> Path:
    """Return the path of the edge file of a hierarchy that comes with the package.

    Args:
        name: "mammals" or "nouns", both from WordNet.

    Examples:
        >>> from riemtorch import embed
        >>> "dog.n.01" in embed.Hierarchy(embed.dataset_path("mammals")).names
        True
    """
    if name not in DATASETS:
        raise InputError(f"there is no bundled data set {name!r}; choose from {', '.join(DATASETS)}")
    return Path(__file__).parents[1] / "data" / DATASETS[name]
