"""Score a model by mean rank and MAP, on the edges that it was trained on or on others."""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np

from riemtorch import embed
from riemtorch.cli import scores, source
from riemtorch.embed.checks import checked_geometry


def run(options: argparse.Namespace, say: Callable[[str], None]) -> dict[str, Any]:
    model = embed.Embedding.load(options.model)
    checked_geometry(model)
    kind = model.kind | {name: value for name in model.kind if (value := getattr(options, name)) is not None}
    if kind["undirected"] and options.closure:
        raise embed.InputError(
            "an undirected graph has no closure: leave out --closure, or pass --no-undirected"
        )
    own = model.all_edges()
    if source.given(options):
        edges, facts = source.read(options, say, undirected=kind["undirected"])
        graph = embed.Graph(edges, **kind)
        _compare_edges(graph, model, say)
        return {"read": facts} | scores.report(graph, model, say, options.sample)
    if own is None:
        raise embed.InputError(f"{options.model} does not record its edges: name their file after it")
    if model.kind["undirected"] and not kind["undirected"]:
        raise embed.InputError(
            f"{options.model} does not record its edges' directions: name their file after it"
        )
    graph = embed.Graph(embed.EdgeList(model.names, np.unique(own.astype(np.int32), axis=0)), **kind)
    if model.held_out is not None:
        held_out = np.sort(model.held_out) if graph.undirected else model.held_out
        graph = graph.without(held_out, model.settings.get("holdout_from", "edges"))
    return scores.report(graph, model, say, options.sample)


def _compare_edges(graph: embed.Graph, model: embed.Embedding, say: Callable[[str], None]) -> None:
    """Say where a file's score is no plain reconstruction."""
    index = {name: row for row, name in enumerate(graph.names)}
    rows = np.array([index.get(name, -1) for name in model.names])

    def in_file(pairs: np.ndarray | None) -> int:
        ends = np.empty((0, 2), int) if pairs is None else rows[pairs]
        return int(graph.targets.multiply(graph.matrix_of(ends[(ends >= 0).all(1)])).nnz) // (
            1 + graph.undirected
        )

    if model.edges is not None and (absent := len(model.edges) - in_file(model.edges)) > 0:
        say(f"{absent:,} edges that the model was trained on are not in the file, so they count against it")
    if held := in_file(model.held_out):
        say(f"this score includes {held:,} held-out edges; without a file, eval scores those apart")
