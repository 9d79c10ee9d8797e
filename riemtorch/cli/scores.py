"""Print a graph's scores."""

from collections.abc import Callable
from typing import Any

import numpy as np

from riemtorch import embed
from riemtorch.embed.measures.auc import MOST_PAIRS, is_sampled
from riemtorch.embed.measures.distortion import sources_of


def report(
    graph: embed.Graph,
    embedding: embed.Embedding,
    say: Callable[[str], None],
    sample: int | None,
    prefix: str = "",
    *,
    every_measure: bool = False,
) -> dict[str, Any]:
    """Print and return the scores of reconstruction, and of link prediction if edges are held out.

    Distortion and AUC ignore the edges' directions, so a directed graph gets them only with `every_measure`.
    """
    every_measure |= graph.undirected
    result = _ranks(embed.score(graph, embedding, sample=sample), len(graph.with_targets()), say, prefix)
    if every_measure:
        result |= _distortion(graph, embedding, sample, say, prefix)
    if held := len(graph.held_out):
        prefix += f"{held:,} held-out edges: "
        nodes = int(np.count_nonzero(np.diff(graph.matrix_of(graph.held_out).indptr)))
        score = embed.score_held_out(graph, embedding, sample=sample)
        result["held_out"] = _ranks(score, nodes, say, prefix) | {"edges": held}
        if every_measure:
            result["held_out"] |= _auc(graph, embedding, say, prefix)
    return result


def _ranks(score: embed.Score, nodes: int, say: Callable[[str], None], prefix: str) -> dict[str, Any]:
    note = _about_sample(score.nodes, nodes)
    say(f"{prefix}mean rank {score.mean_rank:.3f}, MAP {score.mean_average_precision:.4f}{note}")
    return {
        "mean_rank": score.mean_rank,
        "map": score.mean_average_precision,
        "nodes": score.nodes,
        "sampled": bool(note),
    }


def _distortion(
    graph: embed.Graph,
    embedding: embed.Embedding,
    sample: int | None,
    say: Callable[[str], None],
    prefix: str,
) -> dict[str, Any]:
    value, sources = embed.distortion(graph, embedding, sample), len(sources_of(graph, sample))
    note = _about_sample(sources, len(np.unique(graph.pairs)))
    say(f"{prefix}distortion {value:.4f}{' at the best scale' * (embedding.scales is None)}{note}")
    return {"distortion": value, "distortion_nodes": sources, "distortion_sampled": bool(note)}


def _auc(
    graph: embed.Graph, embedding: embed.Embedding, say: Callable[[str], None], prefix: str
) -> dict[str, Any]:
    sampled = is_sampled(len(embedding.names))
    try:
        value = embed.link_auc(graph, embedding)
    except embed.InputError as error:  # a complete graph has no AUC, but its other scores stand
        say(f"{prefix}no AUC, since {error}")
        return {"auc": None, "auc_sampled": sampled}
    say(f"{prefix}AUC {value:.4f}" + f" (against a sample of {MOST_PAIRS:,} pairs)" * sampled)
    return {"auc": value, "auc_sampled": sampled}


def _about_sample(scored: int, nodes: int) -> str:
    return f" (a sample of {scored:,} of {nodes:,} nodes)" if scored < nodes else ""
