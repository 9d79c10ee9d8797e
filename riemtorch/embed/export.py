"""Write an embedding as text that other programs read."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from riemtorch.embed.checks import checked_geometry
from riemtorch.embed.errors import InputError
from riemtorch.embed.io.files import PathLike, check_output, replacing
from riemtorch.embed.model import Embedding
from riemtorch.embed.spaces import HYPERBOLIC, Chart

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


def export(
    embedding: Embedding,
    path: PathLike,
    format: str | None = None,
    *,
    coordinates: str | None = None,
    max_radius: float | None = None,
) -> Exported:
    """Write the names and points as "word2vec" text or "csv", in UTF-8, with every digit of float64.

    `format` defaults by the suffix. `coordinates` is "stored" or "poincare" (the ball), and defaults to
    the ball for a hyperbolic model in word2vec text. `max_radius` pulls farther points in to that
    distance from the ball's centre, which changes their distances.
    """
    format = chosen_format(path, format)
    check_output(path, "the output")
    geometry = checked_geometry(embedding)
    if embedding.scales is not None or len(geometry.factors) > 1:
        raise InputError("these formats have no place for a product's factors or for scales")
    chart = geometry.charts[0]
    if _in_ball(geometry.factors[0].kind, format, coordinates, max_radius):
        space = "poincare"
        points, moved, far = _ball_points(chart, max_radius)
    else:
        space, points, moved, far = embedding.manifold, np.asarray(embedding.points, np.float64), 0, 0

    if format == "csv":
        names = [f"'{name}" if _NEEDS_APOSTROPHE.match(name) else name for name in embedding.names]
        lines = _csv_lines(names, points)
    else:
        names = _single_words(embedding.names)
        lines = _word2vec_lines(names, points)
    try:
        with replacing(path) as file:
            file.writelines(line.encode() for line in lines)
    except UnicodeEncodeError as error:
        raise InputError(f"the name in {error.object[:60]!r} is not valid Unicode: rename its node") from None
    changed = sum(new != old for new, old in zip(names, embedding.names, strict=True))
    return Exported(format, space, len(names), points.shape[1], changed, moved, far)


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


def _in_ball(space: str, format: str, coordinates: str | None, max_radius: float | None) -> bool:
    if coordinates not in (None, *COORDINATES):
        raise InputError(f"unknown coordinates {coordinates!r}: choose {' or '.join(COORDINATES)}")
    asked = coordinates == "poincare" or max_radius is not None
    if space not in HYPERBOLIC:
        if asked:
            raise InputError(
                f"a {space} model has no place in the Poincaré ball: "
                "leave out --coordinates poincare and --max-radius"
            )
        return False
    if space == "lorentz" and coordinates == "stored":
        if asked:
            raise InputError("--max-radius writes coordinates of the ball: leave out --coordinates stored")
        return False
    return asked or space == "poincare" or format == "word2vec"


def _ball_points(chart: Chart, max_radius: float | None) -> tuple[np.ndarray, int, int]:
    """The points, how many were pulled in, and how many are too far out for float32."""
    points, radii = chart.coordinates, np.arccosh(chart.scale - 1)
    moved = 0
    if max_radius is not None:
        if not max_radius > 0:
            raise InputError(f"--max-radius is {max_radius}: give a distance above 0")
        outside, points = radii > max_radius, points.copy()
        points[outside] *= np.tanh(max_radius / 2) / np.linalg.norm(points[outside], axis=1, keepdims=True)
        moved, radii = int(outside.sum()), radii.clip(max=max_radius)
    if radii.max() > _MOST_FLOAT64_RADIUS:
        raise InputError(
            f"a point at radius {radii.max():.1f} cannot be told from the ball's boundary, even in float64: "
            f"give --max-radius {_MOST_FLOAT64_RADIUS} or less"
        )
    return points, moved, int(np.sum(radii > MOST_FLOAT32_RADIUS))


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


def _word2vec_lines(words: list[str], points: np.ndarray) -> Iterator[str]:
    yield f"{len(words)} {points.shape[1]}\n"
    for word, point in zip(words, points, strict=True):
        yield f"{word} {' '.join(map(repr, point.tolist()))}\n"


def _csv_lines(names: list[str], points: np.ndarray) -> Iterator[str]:
    yield f"name,{','.join(f'x{column}' for column in range(points.shape[1]))}\r\n"
    for name, point in zip(names, points, strict=True):
        # Always quoted: where the separator is a semicolon, a bare a;=1+1 would give a formula its own cell.
        quoted = name.replace('"', '""')
        yield f'"{quoted}",{",".join(map(repr, point.tolist()))}\r\n'
