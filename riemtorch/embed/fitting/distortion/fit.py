"""Fit distances to the lengths of shortest paths, in the measure of Gu et al. (2019)."""

import math

import numpy as np
import torch
from torch import Tensor

from riemtorch.embed import limits
from riemtorch.embed.fitting.distortion.landmarks import Landmarks, landmark_count, landmarks_of
from riemtorch.embed.fitting.distortion.loss import Terms, evaluate
from riemtorch.embed.fitting.distortion.start import starting_scales, starting_tangents
from riemtorch.embed.fitting.fit import Diverged, FitOptions, Fitter
from riemtorch.embed.fitting.product import MAX_RADIUS, Product, from_origin
from riemtorch.embed.graphs.graph import Graph
from riemtorch.embed.spaces import HYPERBOLIC

_LANDMARKS_A_STEP, _PARTNERS_A_STEP = 64, 4
_BLOCK = 2048  # nodes, whose tables of pairs then stay in the cache
_SHORTEST = 0.1  # in mean paths, at the start
_TRIAL_NODES, _TRIAL_EPOCHS = 1000, 300


class DistortionFitter(Fitter):
    """The "distortion" objective. An epoch is one step, which measures every node against a few landmarks."""

    def __init__(self, graph: Graph, options: FitOptions) -> None:
        super().__init__(graph, options)
        factors, device, count = options.factors, options.device, len(graph)
        dim = sum(factor.dim for factor in factors)
        limits.check_training(
            count * (4 * landmark_count(count) + 2400 + 64 * (dim + len(factors))), count, dim
        )
        if "landmarks" not in options.shared:
            options.shared["landmarks"] = landmarks_of(graph, np.random.default_rng(options.seed))
        rng = np.random.default_rng([options.seed, 0])
        self._landmarks: Landmarks = options.shared["landmarks"]
        self.epochs = min(max(10_000_000 // count, 400), 2000) if options.epochs is None else options.epochs
        if options.trial:
            self._landmarks, self.epochs = (
                self._landmarks.sample(_TRIAL_NODES, rng),
                min(self.epochs, _TRIAL_EPOCHS),
            )
        self.lr = round(0.8 * options.optimizer.lr, 6) if options.lr is None else options.lr
        if options.init:
            self._product = Product.from_model(factors, options.init, [1.0] * len(factors), rng, device)
        else:
            scales = starting_scales(factors)
            tangents = starting_tangents(self._landmarks, factors, rng) / np.repeat(
                scales, [f.dim for f in factors]
            )
            self._product = Product.from_tangents(
                factors, tangents, list(scales * self._landmarks.unit), device
            )
        self._tables = [table.detach().as_subclass(Tensor) for table in self._product.tables]
        self.prepare(self._product.tables, self._product.log_scales)

    def run_epoch(self, epoch: int, rng: np.random.Generator) -> dict[str, float]:
        # A pair far shorter than a step cannot be resolved yet, and its pull would drown all the others.
        shortest = 0.0 if self.graph.lengths is None else _SHORTEST * (1 - epoch / self.epochs) ** 2
        terms, scales, log_scales = (
            self._evaluate(rng, _LANDMARKS_A_STEP, shortest),
            self._scales(),
            self._product.log_scales,
        )
        if not math.isfinite(distortion := float(terms.errors / terms.pairs.clamp_min(1))):
            raise Diverged
        for i, (table, gradient) in enumerate(zip(self._product.tables, terms.points, strict=True)):
            table.grad = gradient / min(_LANDMARKS_A_STEP, len(self._landmarks.rows))
            if self.options.factors[i].kind in HYPERBOLIC:
                # Both ends of a pair move with the scale: see `_rescale_radii`.
                terms.log_scales[i] -= 2 * scales[i] * (gradient * _outward(self._tables[i])).sum()
        log_scales.grad, before = terms.log_scales, log_scales.detach().clone()
        # Steps are measured in mean paths, whatever a factor's scale. They shrink faster than the scales'
        # steps do, because noisy points make a flatter space look better than it is.
        self.step(epoch, self.epochs, [(1 - epoch / self.epochs) / scale for scale in scales], scale_lr=0.025)
        self._rescale_radii(before)
        return {"distortion": distortion}

    def result(self) -> tuple[np.ndarray, np.ndarray | None]:
        return self._product.result()

    def error(self) -> float:
        terms = self._evaluate(np.random.default_rng(0), len(self._landmarks.rows))
        return float(terms.errors / terms.pairs.clamp_min(1))

    def _scales(self) -> list[float]:
        return (self._product.log_scales.detach().exp() / self._landmarks.unit).tolist()

    def _evaluate(self, rng: np.random.Generator, landmarks: int, shortest: float = 0.0) -> Terms:
        """Sum the terms of all nodes. Each block of them draws its own landmarks."""
        known, factors, scales, device = (
            self._landmarks,
            self.options.factors,
            self._scales(),
            self.options.device,
        )
        blocks = []
        for start in range(0, len(known.components), _BLOCK):
            chosen = rng.choice(len(known.rows), min(landmarks, len(known.rows)), replace=False)
            paths = torch.as_tensor(known.lengths[chosen, start : start + _BLOCK].T.copy(), device=device)
            nodes = [table[start : start + _BLOCK] for table in self._tables]
            blocks.append(
                evaluate(
                    factors, scales, nodes, [t[known.rows[chosen]] for t in self._tables], paths, shortest
                )
            )
        gradients = [torch.cat(parts) for parts in zip(*(block.points for block in blocks), strict=True)]
        if len(known.small):
            turns = rng.choice(known.partners.shape[1], _PARTNERS_A_STEP, replace=False)
            paths = torch.as_tensor(known.partner_lengths[:, None, turns], device=device)
            nodes = [table[known.small, None] for table in self._tables]
            blocks.append(
                evaluate(
                    factors,
                    scales,
                    nodes,
                    [t[known.partners[:, turns]] for t in self._tables],
                    paths,
                    shortest,
                )
            )
            for gradient, more in zip(gradients, blocks[-1].points, strict=True):
                gradient[known.small] += more[:, 0]
        return Terms(
            torch.stack([block.errors for block in blocks]).sum(),
            torch.stack([block.pairs for block in blocks]).sum(),
            gradients,
            torch.stack([block.log_scales for block in blocks]).sum(0),
        )

    @torch.no_grad()
    def _rescale_radii(self, before: Tensor) -> None:
        """Keep each hyperbolic point's scaled radius when the scale changes, so that only the curvature does.

        Otherwise all points would have to grow at once for the scale to shrink, and it would hardly move.
        """
        log_scales = self._product.log_scales
        for i, (factor, table) in enumerate(zip(self.options.factors, self._tables, strict=True)):
            if factor.kind in HYPERBOLIC:
                sinhs = table[:, 1:].norm(dim=1, keepdim=True).clamp_min(1e-300)
                radii = sinhs.asinh()
                room = (MAX_RADIUS / radii.max()).clamp_min(1).log()
                log_scales[i] = log_scales[i].maximum(before[i] - room)
                table.copy_(
                    from_origin(factor, table[:, 1:] * (radii / sinhs * (before[i] - log_scales[i]).exp()))
                )


def _outward(points: Tensor) -> Tensor:
    """Return the velocity of points on the hyperboloid whose radii all grow at the same relative rate."""
    sinhs = points[:, 1:].norm(dim=1, keepdim=True).clamp_min(1e-300)
    return torch.cat([sinhs, points[:, 1:] * (points[:, :1] / sinhs)], 1) * sinhs.asinh()
