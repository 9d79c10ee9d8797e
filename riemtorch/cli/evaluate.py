"""Score a model by mean rank, MAP, distortion and link AUC, on its own edges or on others."""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np

from riemtorch import embed
from riemtorch.cli import scores, source
from riemtorch.embed.checks import checked_geometry
from riemtorch.embed.measures.auc import check_unseen
from riemtorch.embed.names import rows_of


def run(options: argparse.Namespace, say: Callable[[str], None]) -> dict[str, Any]:
    model = embed.Embedding.load(options.model)
    checked_geometry(model)
    kind, result = _kind(options, model), dict[str, Any]()
    held_out = []
    if source.given(options):
        edges, result["read"] = source.read(
            options, say, undirected=kind["undirected"], lengths=kind["lengths"]
        )
        if kind["lengths"] and edges.weights is None and options.lengths is None:
            raise embed.InputError(
                f"{options.model} was trained on edge lengths, and these edges have none other than 1: "
                "name the file that has them, or pass --no-lengths to count each edge as 1"
            )
        graph = embed.Graph(edges, **kind)
        pairs, lengths = rows_of(graph.names, model.names)[graph.pairs], graph.lengths
    else:
        pairs, lengths = _own_edges(options, model, kind), model.lengths if kind["lengths"] else None
        held_out += [] if model.held_out is None else [model.held_out]
    if options.held_out is not None:
        of_file = argparse.Namespace(
            **vars(options) | {"edges": options.held_out, "dataset": None, "part": True}
        )
        edges, result["read_held_out"] = source.read(of_file, say, undirected=kind["undirected"])
        held_out.append(rows_of(edges.names, model.names)[edges.pairs])
        check_unseen(held_out[-1], model)
    if held_out or not source.given(options):
        graph = _split(model, pairs, lengths, held_out, kind)
    if source.given(options):
        _compare_edges(graph, model, say)
    return result | scores.report(graph, model, say, options.sample, every_measure=True)


def _kind(options: argparse.Namespace, model: embed.Embedding) -> dict[str, Any]:
    """Return the arguments of the `Graph`: those of the training, unless a flag says otherwise."""
    kind = model.kind | {name: value for name in model.kind if (value := getattr(options, name)) is not None}
    if kind["undirected"] and options.closure:
        raise embed.InputError(
            "an undirected graph has no closure: leave out --closure, or pass --no-undirected"
        )
    if options.edges == options.held_out == "-":
        raise embed.InputError("standard input cannot hold both EDGES and --held-out: name a file for one")
    as_trained = kind["undirected"] and model.lengths is not None
    return kind | {"lengths": as_trained if options.lengths is None else options.lengths}


def _own_edges(options: argparse.Namespace, model: embed.Embedding, kind: dict[str, Any]) -> np.ndarray:
    if model.edges is None:
        lacking = "edges"
    elif model.kind["undirected"] and not kind["undirected"]:
        lacking = "edges' directions"
    elif kind["lengths"] and model.lengths is None:
        lacking = "edges' lengths"
    else:
        return model.edges
    raise embed.InputError(f"{options.model} does not record its {lacking}: name their file after it")


def _split(
    model: embed.Embedding,
    pairs: np.ndarray,
    lengths: np.ndarray | None,
    held_out: list[np.ndarray],
    kind: dict[str, Any],
) -> embed.Graph:
    """Return the graph of all these rows of the model, less each held-out set. The last of those is to be scored."""
    parts = [np.asarray(part, np.int32).reshape(-1, 2) for part in (pairs, *held_out)]
    parts = [np.sort(part) if kind["undirected"] else part for part in parts]
    whole, places = np.unique(np.vstack(parts), axis=0, return_index=True)
    if lengths is not None:  # no path takes a held-out edge, so any length will do for it
        lengths = np.append(lengths, np.ones(sum(map(len, held_out))))[places]
    graph = embed.Graph(embed.EdgeList(model.names, whole, lengths), **kind)
    for part in parts[1:]:
        graph = graph.without(part, model.settings.get("holdout_from", "edges"))
    if not graph.edge_count:
        raise embed.InputError(
            "all the edges are held out: as EDGES, name those that the model was trained on"
        )
    return graph


def _compare_edges(graph: embed.Graph, model: embed.Embedding, say: Callable[[str], None]) -> None:
    """Print a note if the file's edges differ from those that the model was trained on."""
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
