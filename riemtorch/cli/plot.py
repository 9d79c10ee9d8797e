"""Draw a model in the Poincaré disk, as PNG or SVG."""

import argparse
from collections.abc import Callable
from typing import Any

from riemtorch import embed
from riemtorch.embed.io.files import check_output
from riemtorch.embed.plot import chosen_format


def run(options: argparse.Namespace, say: Callable[[str], None]) -> dict[str, Any]:
    chosen_format(options.out)
    check_output(options.out, inputs=[options.model])
    result = embed.plot(
        embed.Embedding.load(options.model),
        options.out,
        labels=options.labels,
        label=options.label,
        root=options.root,
        shrink=options.shrink,
        max_nodes=options.max_nodes,
        factor=options.factor,
    )
    say(f"wrote {options.out}: {result.nodes:,} nodes, {result.edges:,} edges, {len(result.labels):,} labels")
    say(result.caption)
    for warning in result.warnings:
        say(f"warning: {warning}")
    return {"out": str(options.out), **result._asdict()}
