"""The ranking objective: each node's targets should be nearer to it than any other node."""

import math
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from riemtorch import ManifoldParameter
from riemtorch.embed import limits
from riemtorch.embed.fitting.fit import Diverged, FitOptions, Fitter
from riemtorch.embed.fitting.product import jittered
from riemtorch.embed.fitting.rank.autograd import AutogradLoss
from riemtorch.embed.fitting.rank.coordinates import COORDINATES, ProductCoordinates
from riemtorch.embed.fitting.rank.fused import FusedLoss
from riemtorch.embed.fitting.rank.recipe import for_skeleton, recipe_for, wants_skeleton
from riemtorch.embed.fitting.rank.skeleton import skeleton_of, with_twigs
from riemtorch.embed.fitting.rank.start import skeleton_tangents, starting_tangents
from riemtorch.embed.graphs.forest import Forest, spanning_forest
from riemtorch.embed.graphs.graph import Graph
from riemtorch.embed.measures.scoring import score
from riemtorch.embed.model import Embedding
from riemtorch.embed.spaces import name_of

_TRIAL = 0.1  # of the epochs
_TRIAL_SAMPLE = 2000


class RankFitter(Fitter):
    """The "rank" objective. An epoch visits every node once, or every node of the skeleton.

    The points are stored in a spanning forest's order.
    """

    def __init__(self, graph: Graph, options: FitOptions) -> None:
        super().__init__(graph, options)
        factors, init, device = options.factors, options.init, options.device
        dim, space = sum(factor.dim for factor in factors), factors[0].kind
        self._product = (
            ProductCoordinates(factors, init.scales if init else None, device) if len(factors) > 1 else None
        )
        self._coordinates = self._product or COORDINATES[space]
        # A product's loss is that of hyperbolic space, applied to the product's distance.
        self._recipe = self._whole_recipe = recipe_for(
            graph, dim, "lorentz" if self._product else space, options.epochs
        )
        self._fused = not self._product and space == "lorentz" and device.type == "cpu"
        _check_size(graph, dim, self._recipe.batches, self._fused)
        self.epochs = math.ceil(self._recipe.epochs * (_TRIAL if options.trial else 1))
        default_lr = round(options.optimizer.lr * self._coordinates.step_scale * self._recipe.lr_factor, 6)
        self.lr = default_lr if options.lr is None else options.lr
        self._set_up(not self._product and init is None and wants_skeleton(graph, dim, space))

    def _set_up(self, skeleton: bool) -> None:
        rng, forest = np.random.default_rng(self.options.seed), spanning_forest(self.graph)
        self._skeleton, self._recipe = skeleton_of(forest) if skeleton else None, self._whole_recipe
        if self._skeleton:
            forest, self._recipe = self._skeleton.forest, for_skeleton(self._recipe, self._skeleton.forest)
        start = self._start(forest, rng).to(self.options.device)
        self._table = ManifoldParameter(start, self._coordinates.manifold)
        self.prepare([self._table], self._coordinates.log_scales, forest.places)
        self._loss = FusedLoss(forest, rng) if self._fused else AutogradLoss(self._coordinates, forest, rng)

    def _start(self, forest: Forest, rng: np.random.Generator) -> torch.Tensor:
        if self._skeleton:
            vectors = skeleton_tangents(self._skeleton, self.options.factors[0].dim, self._recipe, rng)
            return self._coordinates.start(torch.from_numpy(vectors))
        if (init := self.options.init) is None:
            tangents = []
            for _, dim in self.options.factors:
                recipe = (
                    recipe_for(self.graph, dim, "lorentz", self.epochs) if self._product else self._recipe
                )
                tangents.append(starting_tangents(forest, dim, recipe, rng))
            return self._coordinates.start(torch.from_numpy(np.hstack(tangents)))
        nodes = np.argsort(forest.places)
        parameters = self._coordinates.parameters(torch.from_numpy(init.points[nodes]))
        return jittered(self._coordinates.manifold, parameters, init.is_new[nodes], rng)

    def run_epoch(self, epoch: int, rng: np.random.Generator) -> dict[str, float]:
        batches, init = self._recipe.batches, self.options.init
        nodes, total = rng.permutation(np.flatnonzero(self._loss.target_counts)), 0.0
        for step, batch in enumerate(np.array_split(nodes, batches), epoch * batches):
            if len(batch):
                progress = step / (self.epochs * batches)
                # A warm start at a reduced rate skips the early, soft stages of the loss.
                stage = self._recipe.stage(
                    1 - (1 - progress) * init.lr_factor if init and init.lr_factor else progress
                )
                misses, self._table.grad = self._loss.evaluate(
                    self._table, np.sort(batch), stage, int(rng.integers(2**62))
                )
                if not math.isfinite(misses):
                    raise Diverged
                self.step(step, self.epochs * batches, scale_lr=0.002)
                total += misses
        return {"misses": total / self._loss.forest.targets.nnz}

    def result(self) -> tuple[np.ndarray, np.ndarray | None]:
        table = self._table.detach().as_subclass(torch.Tensor)
        if self._skeleton:
            dim = self.options.factors[0].dim
            origin = self._coordinates.start(table.new_zeros(1, dim))
            radii = 2 * self._coordinates.manifold.dist(origin, table).cpu().numpy()
            directions = normalize(table[:, -dim:]).cpu().numpy()
            tangents = with_twigs(self._skeleton, radii, directions, np.random.default_rng(self.options.seed))
            return self._coordinates.points(self._coordinates.start(torch.from_numpy(tangents))).numpy(), None
        points = self._coordinates.points(table).cpu().numpy()
        scales = self._product.scales().detach().cpu().numpy() if self._product else None
        return points[self._loss.forest.places], scales

    def error(self) -> float:
        points, scales = self.result()
        model = Embedding(self.graph.names, points, name_of(self.options.factors), scales=scales)
        return 1 - score(self.graph, model, sample=_TRIAL_SAMPLE).mean_average_precision

    def state(self) -> dict[str, Any]:
        return super().state() | {
            "remembered": torch.from_numpy(self._loss.remembered),
            "skeleton": self._skeleton is not None,
        }

    def load(self, state: dict[str, Any]) -> None:
        # A run goes on as it began, and one of format 1 trained every node.
        if (skeleton := state.get("skeleton", False)) != (self._skeleton is not None):
            self._set_up(skeleton)
        super().load(state)
        self._loss.remembered[:] = state["remembered"].numpy()


def _check_size(graph: Graph, dim: int, batches: int, fused: bool) -> None:
    batch = (graph.targets.nnz + 40 * len(graph)) // batches * (1 if fused else 5)  # rows, with temporaries
    limits.check_training(
        (6 * len(graph) + batch) * 8 * (dim + 1) + 200 * len(graph) + limits.BYTES_A_PAIR * graph.targets.nnz,
        len(graph),
        dim,
    )
