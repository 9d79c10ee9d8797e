"""Write an embedding as text that other programs read."""

import codecs
import csv
import re
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from riemtorch.embed.checks import checked_geometry
from riemtorch.embed.errors import InputError
from riemtorch.embed.io.files import PathLike, check_output, replacing
from riemtorch.embed.model import Embedding
from riemtorch.embed.spaces import HYPERBOLIC, ConformalChart, SpaceFactor, name_of, parts_of

FORMATS = ("word2vec", "csv")
COORDINATES = ("stored", "poincare")
_FORMAT_OF_SUFFIX = {".csv": "csv"} | dict.fromkeys([".txt", ".vec", ".w2v", ".word2vec"], "word2vec")

# Beyond these radii, 1 - |x| is within a few roundings of 0.
_MOST_FLOAT64_RADIUS = 35
MOST_FLOAT32_RADIUS = 15

_WHITESPACE = re.compile(r"\s")
# A leading apostrophe is escaped too, so that dropping one always gives the name back.
_NEEDS_APOSTROPHE = re.compile(r"['\t\r\n]|[\s\x00]*[=+\-@＝＋－＠]")


class Exported(NamedTuple):
    """What `export` wrote, and what it changed on the way."""

    format: str
    coordinates: str
    """The manifold whose coordinates were written."""
    nodes: int
    columns: int
    changed_names: int
    """Names that got underscores (word2vec) or a leading apostrophe (CSV)."""
    moved_points: int
    """Points that `max_radius` pulled in."""
    beyond_float32: int
    """Points of the ball that float32 can hardly tell from the boundary, or not at all."""
    scales: list[float] | None = None
    """What each written factor's distances must be multiplied by, if the model has scales."""


def export(
    embedding: Embedding,
    path: PathLike,
    format: str | None = None,
    *,
    coordinates: str | None = None,
    max_radius: float | None = None,
    factor: int | None = None,
) -> Exported:
    """Write the names and points as "word2vec" text or "csv", in UTF-8, with every digit of float64.

    Args:
        embedding: The model. A product's factors and any scales get columns of their own in CSV.
        path: The file to write.
        format: By default it follows from the suffix.
        coordinates: "stored", or "poincare" for the ball's in every hyperbolic factor. The default is the
            ball's in word2vec text.
        max_radius: Farther points are pulled in to this distance from the ball's centre, before any scale.
            That changes their distances.
        factor: Write only this factor of a product, counted from 1. Word2vec text holds no more than one.

    Examples:
        >>> import numpy as np
        >>> from riemtorch import embed
        >>> model = embed.Embedding(["cat", "mammal"], np.array([[0.5, 0.0], [0.0, 0.0]]), "poincare")
        >>> written = embed.export(model, "model.txt")
        >>> written.format, written.nodes, written.columns
        ('word2vec', 2, 2)
    """
    format = chosen_format(path, format)
    check_output(path, "the output")
    geometry = checked_geometry(embedding)
    if factor is not None:
        geometry = checked_geometry(embedding := embedding.factor(factor))
    if format == "word2vec" and len(geometry.factors) > 1:
        raise InputError(
            f"word2vec text cannot say which columns belong to which factor of {embedding.manifold}, so its "
            "readers would get wrong distances: write a .csv, or pass --factor N for one factor alone"
        )
    factors, (moved, far) = list(geometry.factors), np.zeros((2, len(embedding.names)), bool)
    parts = parts_of(np.asarray(embedding.points, np.float64), factors)
    if _in_ball({kind for kind, _ in factors}, format, coordinates, max_radius):
        for i, (kind, dim) in enumerate(geometry.factors):
            if kind in HYPERBOLIC:
                parts[i], pulled, beyond = _ball_points(geometry.charts[i], max_radius)
                factors[i], moved, far = SpaceFactor("poincare", dim), moved | pulled, far | beyond
    points, scales = np.hstack(parts), None if embedding.scales is None else geometry.scales.tolist()

    if format == "csv":
        names = [f"'{name}" if _NEEDS_APOSTROPHE.match(name) else name for name in embedding.names]
    else:
        names = _single_words(embedding.names)
    try:
        with replacing(path) as file:
            if format == "csv":
                _write_csv(file, names, points, factors, scales or [])
            else:
                _write_word2vec(file, names, points)
    except UnicodeEncodeError as error:
        raise InputError(f"the name in {error.object[:60]!r} is not valid Unicode: rename its node") from None
    changed = sum(new != old for new, old in zip(names, embedding.names, strict=True))
    return Exported(
        format,
        name_of(factors),
        len(names),
        points.shape[1],
        changed,
        int(moved.sum()),
        int(far.sum()),
        scales,
    )


def chosen_format(path: PathLike, format: str | None) -> str:
    format = format or _FORMAT_OF_SUFFIX.get(Path(path).suffix.lower())
    if format is None:
        raise InputError(
            f"the suffix of {path} names no format: end it in {', '.join(_FORMAT_OF_SUFFIX)}, "
            "or give --format word2vec or --format csv"
        )
    if format not in FORMATS:
        raise InputError(f"unknown format {format!r}: choose {' or '.join(FORMATS)}")
    if (suffix := Path(path).suffix.lower()) in (".gz", ".bz2", ".xz", ".zst", ".zip", ".npz"):
        raise InputError(f"{path} would hold plain text, which readers of {suffix} refuse: drop that suffix")
    return format


def _in_ball(spaces: set[str], format: str, coordinates: str | None, max_radius: float | None) -> bool:
    """Return whether hyperbolic factors are written in the ball's coordinates. Refuse options that conflict."""
    if coordinates not in (None, *COORDINATES):
        raise InputError(f"unknown coordinates {coordinates!r}: choose {' or '.join(COORDINATES)}")
    asked = coordinates == "poincare" or max_radius is not None
    if spaces.isdisjoint(HYPERBOLIC):
        if asked:
            raise InputError(
                f"a {' and '.join(sorted(spaces))} model has no place in the Poincaré ball: "
                "leave out --coordinates poincare and --max-radius"
            )
        return False
    if "lorentz" in spaces and coordinates == "stored":
        if asked:
            raise InputError("--max-radius writes coordinates of the ball: leave out --coordinates stored")
        return False
    return asked or "lorentz" not in spaces or format == "word2vec"


def _ball_points(
    chart: ConformalChart, max_radius: float | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the points in the ball, a mask of those pulled in, and a mask of those too far out for float32."""
    points, radii = chart.coordinates, np.arccosh(chart.scale - 1)
    outside = np.zeros(len(points), bool)
    if max_radius is not None:
        if not max_radius > 0:
            raise InputError(f"--max-radius is {max_radius}: give a distance above 0")
        outside, points = radii > max_radius, points.copy()
        points[outside] *= np.tanh(max_radius / 2) / np.linalg.norm(points[outside], axis=1, keepdims=True)
        radii = radii.clip(max=max_radius)
    if radii.max() > _MOST_FLOAT64_RADIUS:
        raise InputError(
            f"a point at radius {radii.max():.1f} cannot be told from the ball's boundary, even in float64: "
            f"give --max-radius {_MOST_FLOAT64_RADIUS} or less"
        )
    return points, outside, radii > MOST_FLOAT32_RADIUS


def _single_words(names: list[str]) -> list[str]:
    owners: dict[str, str] = {}
    for name in names:
        word = _WHITESPACE.sub("_", name) or "_"
        if word in owners:
            raise InputError(
                f"word2vec text holds no whitespace, and {owners[word]!r} and {name!r} would both be written "
                f"{word!r}: rename one, or use --format csv"
            )
        owners[word] = name
    return list(owners)


def _write_word2vec(file: BinaryIO, words: list[str], points: np.ndarray) -> None:
    file.write(f"{len(words)} {points.shape[1]}\n".encode())
    for word, point in zip(words, points, strict=True):
        file.write(f"{word} {' '.join(map(repr, point.tolist()))}\n".encode())


def _write_csv(
    file: BinaryIO, names: list[str], points: np.ndarray, factors: list[SpaceFactor], scales: list[float]
) -> None:
    prefixes = [f"{kind}{number}_" * (len(factors) > 1) for number, (kind, _) in enumerate(factors, 1)]
    titles = [
        f"{prefix}x{i}" for prefix, factor in zip(prefixes, factors, strict=True) for i in range(factor.width)
    ]
    text = codecs.getwriter("utf-8")(file)
    csv.writer(text).writerow(["name", *titles, *(f"{prefix}scale" for prefix in prefixes if scales)])
    # Names are always quoted: where the separator is a semicolon, a bare a;=1+1 would give a formula its own cell.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(
        [name, *point.tolist(), *scales] for name, point in zip(names, points, strict=True)
    )
