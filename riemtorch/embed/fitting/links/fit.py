"""Fit points to a logistic loss on edges and random pairs, and stop early on edges that were set aside."""

import math
from typing import Any

import numpy as np
import torch
from torch.nn.functional import softplus

from riemtorch.embed import limits
from riemtorch.embed.fitting.fit import Diverged, FitOptions, Fitter
from riemtorch.embed.fitting.links.walks import RandomWalk
from riemtorch.embed.fitting.product import Product
from riemtorch.embed.graphs.graph import Graph
from riemtorch.embed.measures.auc import among, auc_of

_EPOCHS, _TRIAL_EPOCHS = 400, 60
_DRAWS = 4  # partners of each kind for a node in an epoch
_BLOCK, _MOST_BLOCKS = 2048, 8

_SET_ASIDE = 0.1  # of the edges
_FEWEST_SET_ASIDE, _MOST_PAIRS = 20, 20_000
_CHECKS = 30  # in a whole pilot
_PATIENCE = 10  # checks without a new best

# At full weight, isolated nodes gather at the origin and look like each other's missing neighbors.
_ISOLATED_WEIGHT = 0.4
_LR = 1.5  # times the optimizer's usual rate
_SCALES = {"lorentz": 2.0, "poincare": 2.0, "euclidean": 2.0, "sphere": 4.0}  # at the start
_LR_FACTORS = {"lorentz": 1.0, "poincare": 1.0, "euclidean": 0.4, "sphere": 0.4}


class LinksFitter(Fitter):
    """The "links" objective. An epoch is one step, which pairs each node with a few neighbors and random nodes.

    A first run, the pilot, has at most half of the epochs. It trains without some edges and stops once their AUC no
    longer rises. The model is then fitted afresh on all edges, for as long as the pilot improved.
    """

    def __init__(self, graph: Graph, options: FitOptions) -> None:
        super().__init__(graph, options)
        self._blocks = min(math.ceil(len(graph) / _BLOCK), _MOST_BLOCKS)
        _check_size(graph, sum(factor.dim for factor in options.factors), self._blocks)
        self.lr = round(options.optimizer.lr * _LR, 6) if options.lr is None else options.lr
        self.epochs = _EPOCHS if options.epochs is None else options.epochs

        rng = np.random.default_rng([options.seed, 0, 1])
        drawn = rng.integers(len(graph), size=(_MOST_PAIRS, 2))
        self._absent = drawn[(drawn[:, 0] != drawn[:, 1]) & ~among(drawn, graph.pairs, len(graph))]
        count = min(int(_SET_ASIDE * graph.edge_count), _MOST_PAIRS)
        # An earlier model has seen the edges that would be set aside, so they could not judge it.
        self._in_pilot = (
            count >= _FEWEST_SET_ASIDE and len(self._absent) > 0 and options.init is None and self.epochs > 1
        )
        # Without a pilot, spaces are compared on edges that were trained on.
        self._present = rng.permutation(graph.pairs)[: count if self._in_pilot else _MOST_PAIRS]
        if options.trial:
            self.epochs = min(self.epochs, _TRIAL_EPOCHS)
        elif options.epochs is None and not self._in_pilot:
            self.epochs //= 2
        # The pilot's planned length, and once it is over, the epoch at which it ended.
        self._pilot_epochs = (self.epochs if options.trial else self.epochs // 2) if self._in_pilot else 0
        self._start(graph.without(self._present) if self._in_pilot else graph)
        self._best_auc, self._best_epochs = self._auc(), 0

    def _start(self, graph: Graph) -> None:
        factors, init, device = self.options.factors, self.options.init, self.options.device
        self._walk, rng = RandomWalk(graph), np.random.default_rng(self.options.seed)
        scales = [_SCALES[factor.kind] / math.sqrt(len(factors)) for factor in factors]
        if init is None:
            self._product = Product.from_tangents(factors, self._walk.layout(factors, rng), scales, device)
        else:
            self._product = Product.from_model(factors, init, scales, rng, device)
        self.prepare(self._product.tables, self._product.log_scales)

    def run_epoch(self, epoch: int, rng: np.random.Generator) -> dict[str, float]:
        # Each block's gradient is as large as all the points, so their number is bounded.
        blocks = np.array_split(rng.permutation(len(self.graph)), self._blocks)
        loss = sum(self._backward(nodes, rng) for nodes in blocks) / len(self.graph)
        if not math.isfinite(loss):
            raise Diverged
        first, last = (0, self._pilot_epochs) if self._in_pilot else (self._pilot_epochs, self.epochs)
        lr_factors = [_LR_FACTORS[factor.kind] for factor in self.options.factors]
        self.step(epoch - first, last - first, lr_factors)
        self._product.confine()
        if self._in_pilot:
            self._validate(epoch + 1)
        return {"loss": loss}

    def _backward(self, nodes: np.ndarray, rng: np.random.Generator) -> float:
        """Add the gradient of the logistic loss at these nodes, and return its sum over them."""
        count, device = len(self.graph), self.options.device
        sources = np.repeat(nodes[:, None], _DRAWS, 1)
        random_nodes = (sources + rng.integers(1, count, sources.shape)) % count
        partners = torch.as_tensor(np.hstack([self._walk.step(sources, rng), random_nodes]), device=device)
        near, far = self._product.distances(torch.as_tensor(nodes[:, None], device=device), partners).chunk(
            2, 1
        )
        # One threshold serves all nodes, so a popular node has to lie near everything.
        threshold = (near.mean() + far.mean()) / 2
        weights = torch.as_tensor(
            np.where(self._walk.degrees[nodes], 1, _ISOLATED_WEIGHT)[:, None], device=device
        )
        loss = (weights * softplus(near - threshold) + softplus(threshold - far)).sum()
        loss.backward()
        return loss.item() / _DRAWS

    def _validate(self, done: int) -> None:
        """Score the edges that were set aside, and at the pilot's end start on all edges."""
        planned = self._pilot_epochs
        interval = math.ceil(planned / _CHECKS)
        if done % interval and done < planned:
            return
        if (auc := self._auc()) > self._best_auc:
            self._best_auc, self._best_epochs = auc, done
        if self.options.trial or (done < planned and done - self._best_epochs < _PATIENCE * interval):
            return
        # A whole linear decay of this length moves as far as the pilot's first `best` steps did.
        best = self._best_epochs
        self._in_pilot, self._pilot_epochs, self.epochs = (
            False,
            done,
            done + round(best * (2 - best / planned)),
        )
        self.check()
        self._start(self.graph)

    def _auc(self) -> float:
        return auc_of(self._lengths(self._present), self._lengths(self._absent)) if len(self._absent) else 0.5

    @torch.no_grad()
    def _lengths(self, pairs: np.ndarray) -> np.ndarray:
        blocks = torch.as_tensor(pairs, device=self.options.device).split(_BLOCK)
        return torch.cat([self._product.distances(*block.T) for block in blocks]).cpu().numpy()

    def result(self) -> tuple[np.ndarray, np.ndarray | None]:
        return self._product.result()

    def error(self) -> float:
        return 1 - max(self._best_auc, self._auc())

    def early_stopping(self) -> dict[str, Any] | None:
        if self._in_pilot or not self._pilot_epochs:
            return None
        return {
            "edges": len(self._present),
            "auc": self._best_auc,
            "best_epoch": self._best_epochs,
            "stopped_after": self._pilot_epochs,
            "final_epochs": self.epochs - self._pilot_epochs,
        }

    def state(self) -> dict[str, Any]:
        progress = [self._in_pilot, self._pilot_epochs, self.epochs, self._best_auc, self._best_epochs]
        return super().state() | {"progress": progress}

    def load(self, state: dict[str, Any]) -> None:
        self._in_pilot, self._pilot_epochs, self.epochs, self._best_auc, self._best_epochs = state["progress"]
        if not self._in_pilot:
            self._walk = RandomWalk(self.graph)
        super().load(state)


def _check_size(graph: Graph, dim: int, blocks: int) -> None:
    rows = 8 * len(graph) + 10 * _DRAWS * len(graph) // blocks  # with temporaries
    limits.check_training(rows * 8 * (dim + 1) + 100 * graph.targets.nnz, len(graph), dim)
