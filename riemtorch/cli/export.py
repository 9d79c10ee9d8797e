"""Write a model as word2vec text or CSV."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from riemtorch import embed
from riemtorch.embed.export import MOST_FLOAT32_RADIUS, Exported, chosen_format
from riemtorch.embed.io.files import check_output


def run(options: argparse.Namespace, say: Callable[[str], None]) -> dict[str, Any]:
    check_output(options.out, inputs=[options.model])
    format = chosen_format(options.out, options.format)
    result = embed.export(
        embed.Embedding.load(options.model),
        options.out,
        format,
        coordinates=options.coordinates,
        max_radius=options.max_radius,
        factor=options.factor,
    )
    say(
        f"wrote {options.out}: {result.nodes:,} nodes, {result.columns} {result.coordinates} coordinates each"
    )
    for remark in _remarks(result, options.out):
        say(remark)
    return {"out": str(options.out), **result._asdict()}


def _remarks(result: Exported, out: Path) -> Iterator[str]:
    if result.changed_names:
        change = (
            "got a leading apostrophe, so that a spreadsheet runs no formula: drop it to get the name back"
            if result.format == "csv"
            else "got underscores for whitespace, which word2vec text cannot hold"
        )
        yield f"{result.changed_names:,} of the names {change}"
    if result.scales and len(result.scales) > 1:
        yield "the distance is sqrt(sum((scale * a factor's distance)^2)), and the last columns hold the scales"
    elif result.scales:
        yield f"multiply distances between these points by the model's scale, {result.scales[0]!r}"
    if result.moved_points:
        yield f"--max-radius pulled in {result.moved_points:,} of the points, which changes their distances"
    if result.beyond_float32:
        yield (
            f"{result.beyond_float32:,} of the points lie beyond radius {MOST_FLOAT32_RADIUS}, where float32 "
            "gives wrong, infinite or NaN distances: read the file as float64"
        )
    if result.format == "word2vec" and result.coordinates == "poincare":
        yield f"in gensim: PoincareKeyedVectors.load_word2vec_format({str(out)!r}, datatype=numpy.float64)"
    elif result.format == "word2vec":
        yield "these are not points of the Poincaré ball, so its distances do not apply to them"
