"""Several points that share one weight, as its blocks or columns do, and their order for a kernel."""

from typing import NamedTuple

from torch import Tensor


class Spread(NamedTuple):
    """A weight of shape (before, points, rows, after), in which the second axis tells the points apart."""

    before: int
    points: int
    rows: int
    after: int

    def entries(self, weights: Tensor) -> Tensor:
        """Return a view with one point after another. Each has its rows first, unless they are the last axis."""
        order = (0, 2, 1, 3, 4) if self.after == 1 else (0, 2, 3, 1, 4)
        return weights.view(-1, *self).permute(order)
