"""The ranking objective: each node's targets should be nearer to it than any other node."""

import math
from typing import Any

import numpy as np
import torch

from riemtorch import ManifoldParameter
from riemtorch.embed import limits
from riemtorch.embed.fitting.fit import Diverged, Fit, Options
from riemtorch.embed.fitting.product import nudged
from riemtorch.embed.fitting.rank.autograd import AutogradLoss
from riemtorch.embed.fitting.rank.coordinates import COORDINATES, Joined
from riemtorch.embed.fitting.rank.fused import FusedLoss
from riemtorch.embed.fitting.rank.recipe import recipe_for
from riemtorch.embed.fitting.rank.start import starting_tangents
from riemtorch.embed.graphs.forest import Forest, spanning_forest
from riemtorch.embed.graphs.graph import Graph
from riemtorch.embed.model import Embedding
from riemtorch.embed.scoring import score
from riemtorch.embed.spaces import name_of

_TRIAL = 0.1  # of the epochs
_TRIAL_SAMPLE = 2000


class RankFit(Fit):
    """An epoch visits every node once. The points are stored in the order of a spanning forest."""

    def __init__(self, graph: Graph, options: Options) -> None:
        super().__init__(graph, options)
        factors, init, device = options.factors, options.init, options.device
        dim, space = sum(factor.dim for factor in factors), factors[0].kind
        self._joined = Joined(factors, init.scales if init else None, device) if len(factors) > 1 else None
        self._coordinates = self._joined or COORDINATES[space]
        # A product's loss is that of hyperbolic space, applied to the product's distance.
        self._recipe = recipe_for(graph, dim, "lorentz" if self._joined else space, options.epochs)
        fused = not self._joined and space == "lorentz" and device.type == "cpu"
        _check_size(graph, dim, self._recipe.batches, fused)
        self.epochs = math.ceil(self._recipe.epochs * (_TRIAL if options.trial else 1))
        default_lr = round(options.optimizer.lr * self._coordinates.step_scale * self._recipe.pace, 6)
        self.lr = default_lr if options.lr is None else options.lr

        rng, forest = np.random.default_rng(options.seed), spanning_forest(graph)
        self._table = ManifoldParameter(self._start(forest, rng).to(device), self._coordinates.manifold)
        self.prepare([self._table], self._coordinates.log_scales, forest.places)
        self._loss = FusedLoss(forest, rng) if fused else AutogradLoss(self._coordinates, forest, rng)

    def _start(self, forest: Forest, rng: np.random.Generator) -> torch.Tensor:
        if (init := self.options.init) is None:
            tangents = []
            for _, dim in self.options.factors:
                recipe = recipe_for(self.graph, dim, "lorentz", self.epochs) if self._joined else self._recipe
                tangents.append(starting_tangents(forest, dim, recipe, rng))
            return self._coordinates.start(torch.from_numpy(np.hstack(tangents)))
        nodes = np.argsort(forest.places)
        parameters = self._coordinates.parameters(torch.from_numpy(init.points[nodes]))
        return nudged(self._coordinates.manifold, parameters, init.is_new[nodes], rng)

    def run_epoch(self, epoch: int, rng: np.random.Generator) -> dict[str, float]:
        batches, init = self._recipe.batches, self.options.init
        nodes, total = rng.permutation(np.flatnonzero(self._loss.target_counts)), 0.0
        for step, batch in enumerate(np.array_split(nodes, batches), epoch * batches):
            if len(batch):
                progress = step / (self.epochs * batches)
                # A layout that is to be kept goes on under the loss that it ended with.
                stage = self._recipe.stage(1 - (1 - progress) * init.pace if init else progress)
                misses, self._table.grad = self._loss.evaluate(
                    self._table, np.sort(batch), stage, int(rng.integers(2**62))
                )
                if not math.isfinite(misses):
                    raise Diverged
                self.step(step, self.epochs * batches, scale_lr=0.002)
                total += misses
        return {"misses": total / self.graph.targets.nnz}

    def result(self) -> tuple[np.ndarray, np.ndarray | None]:
        points = self._coordinates.points(self._table.detach().as_subclass(torch.Tensor)).cpu().numpy()
        scales = self._joined.scales().detach().cpu().numpy() if self._joined else None
        return points[self._loss.forest.places], scales

    def error(self) -> float:
        points, scales = self.result()
        model = Embedding(self.graph.names, points, name_of(self.options.factors), scales=scales)
        return 1 - score(self.graph, model, sample=_TRIAL_SAMPLE).mean_average_precision

    def state(self) -> dict[str, Any]:
        return super().state() | {"remembered": torch.from_numpy(self._loss.remembered)}

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        self._loss.remembered[:] = state["remembered"].numpy()


def _check_size(graph: Graph, dim: int, batches: int, fused: bool) -> None:
    batch = (graph.targets.nnz + 40 * len(graph)) // batches * (1 if fused else 5)  # rows, with temporaries
    limits.check_training(
        (6 * len(graph) + batch) * 8 * (dim + 1) + 200 * len(graph) + limits.BYTES_A_PAIR * graph.targets.nnz,
        len(graph),
        dim,
    )
