"""The loss in torch operations, for any space and device."""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from riemtorch.embed.fitting.rank.coordinates import MAX_HALFWAY_COSH, Coordinates
from riemtorch.embed.fitting.rank.recipe import Stage
from riemtorch.embed.fitting.rank.sampling import LEAST_SLOPE, REMEMBERED, SLACK, Loss
from riemtorch.embed.graphs.forest import Forest


class AutogradLoss(Loss):
    def __init__(
        self,
        coordinates: Coordinates,
        forest: Forest,
        rng: np.random.Generator,
        least_slope: float = LEAST_SLOPE,
    ) -> None:
        super().__init__(forest, rng, least_slope)
        self._coordinates = coordinates

    @torch.no_grad()
    def evaluate(self, points: Tensor, nodes: np.ndarray, stage: Stage, seed: int) -> tuple[float, Tensor]:
        counts, targets = self.target_counts[nodes], self.forest.targets
        samples = np.repeat(np.arange(len(nodes)), counts)
        entries = np.arange(len(samples)) + (targets.indptr[nodes] - np.cumsum(counts) + counts)[samples]
        centres, owners, wanted, negatives = (
            torch.as_tensor(rows, dtype=torch.int64, device=points.device)
            for rows in (nodes, samples, targets.indices[entries], self.negatives(nodes, seed))
        )
        own = points[centres]
        to_targets = self._logs(own[owners], points[wanted], stage)
        to_negatives = self._logs(own[:, None], points[negatives], stage)
        to_negatives.masked_fill_(negatives == centres[:, None], 1e30)
        nearest, places = to_negatives.topk(REMEMBERED, largest=False)
        self.remembered[nodes] = negatives.gather(1, places).cpu().numpy()

        negatives_total = (-stage.sharpness * to_negatives).logsumexp(1)
        misses = torch.sigmoid(stage.sharpness * to_targets + negatives_total[owners])
        pulls = misses * (1 + stage.urgency * (to_targets - nearest[owners, 0] - SLACK).clamp_min(0))
        if self.weights is not None:
            pulls *= torch.as_tensor(self.weights[entries], device=points.device)
        total_pull = pulls.new_zeros(len(nodes)).index_add_(0, owners, pulls)
        pushes = (total_pull[:, None] * (-stage.sharpness * to_negatives).softmax(1)).flatten()
        chance = np.random.default_rng(seed).random()
        slopes = torch.cat([self._rounded(pulls, chance), -self._rounded(pushes, chance)])
        firsts = torch.cat([centres[owners], centres.repeat_interleave(negatives.shape[1])])
        pairs = torch.stack([firsts, torch.cat([wanted, negatives.flatten()])])
        kept = slopes.nonzero()[:, 0]
        return misses.sum().item(), self._gradient(points, pairs[:, kept], slopes[kept], stage)

    def _logs(self, a: Tensor, b: Tensor, stage: Stage) -> Tensor:
        return (self._coordinates.separation(a, b) + stage.softening).log()

    def _rounded(self, slopes: Tensor, chance: float) -> Tensor:
        """Round each slope below `least_slope` to that or to 0, without bias. `chance` is uniform from 0 to 1."""
        if not self.least_slope:
            return slopes
        small = slopes < self.least_slope
        paid = (slopes.where(small, 0).cumsum(0) / self.least_slope + chance).floor()
        return torch.where(small, paid.diff(prepend=paid.new_zeros(1)) * self.least_slope, slopes)

    def _gradient(self, points: Tensor, pairs: Tensor, slopes: Tensor, stage: Stage) -> Tensor:
        """Return the sparse gradient of Σ slope·log(separation + softening), with a row for each end of each pair."""
        ends = points[pairs]
        far = (self._coordinates.cosh_radius(ends) > MAX_HALFWAY_COSH).nonzero(as_tuple=True)
        with torch.enable_grad():
            firsts, seconds = ends.requires_grad_()
            (self._logs(firsts, seconds, stage) @ slopes).backward()  # a product's scales get theirs too
            values = cast(Tensor, ends.grad)
            if len(far[0]):
                log_coshes = self._coordinates.cosh_radius(ends[far]).log()
                values[far] = torch.autograd.grad(log_coshes @ slopes[far[1]].abs(), ends)[0][far]
        return torch.sparse_coo_tensor(
            pairs.view(1, -1), values.flatten(0, 1), points.shape, check_invariants=False
        )
