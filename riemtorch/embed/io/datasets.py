"""The hierarchies that come with the package."""

from pathlib import Path

from riemtorch.embed.errors import InputError

DATASETS = {"mammals": "wordnet_mammals.tsv", "nouns": "wordnet_nouns.tsv.gz"}


def dataset_path(name: str) -> Path:
    """The edge file of a bundled hierarchy: "mammals" or "nouns"."""
    if name not in DATASETS:
        raise InputError(f"there is no bundled data set {name!r}; choose from {', '.join(DATASETS)}")
    return Path(__file__).parents[1] / "data" / DATASETS[name]
