"""Embed a hierarchy or a graph in hyperbolic space, or another: read it, train, score and save."""

from riemtorch.embed.errors import InputError
from riemtorch.embed.export import export
from riemtorch.embed.fitting.objectives import OBJECTIVES
from riemtorch.embed.fitting.optimizers import OPTIMIZERS
from riemtorch.embed.fitting.training import Training, train
from riemtorch.embed.graphs.graph import Graph, Hierarchy
from riemtorch.embed.io.datasets import DATASETS, dataset_path
from riemtorch.embed.io.edge_list import EdgeList
from riemtorch.embed.io.sources import as_edge_list, read_edges
from riemtorch.embed.measures.auc import link_auc
from riemtorch.embed.measures.distortion import distortion
from riemtorch.embed.measures.scoring import Score, score, score_held_out
from riemtorch.embed.model import Embedding
from riemtorch.embed.neighbors import neighbors
from riemtorch.embed.plot import plot

__all__ = [
    "DATASETS",
    "OBJECTIVES",
    "OPTIMIZERS",
    "EdgeList",
    "Embedding",
    "Graph",
    "Hierarchy",
    "InputError",
    "Score",
    "Training",
    "as_edge_list",
    "dataset_path",
    "distortion",
    "export",
    "link_auc",
    "neighbors",
    "plot",
    "read_edges",
    "score",
    "score_held_out",
    "train",
]
