"""Normal coordinates about a point, which are all that means and batch normalisation need of a manifold."""

from riemtorch.manifolds.base import Manifold
from riemtorch.manifolds.formulas.charts.base import Chart, Normalised
from riemtorch.manifolds.formulas.charts.hyperbolic import BallChart, LorentzChart
from riemtorch.manifolds.formulas.charts.spd import AffineInvariantChart, LogEuclideanChart
from riemtorch.manifolds.lorentz import Lorentz
from riemtorch.manifolds.poincare import PoincareBall, PoincareBallExact
from riemtorch.manifolds.spd import SymmetricPositiveDefinite

__all__ = ["AffineInvariantChart", "Normalised", "chart_type"]


def chart_type(manifold: Manifold) -> type[Chart]:
    """Return the quickest chart for this manifold's exact type. A subclass may have changed the geometry."""
    if type(manifold) is SymmetricPositiveDefinite:
        return AffineInvariantChart if manifold.default_metric == "AIM" else LogEuclideanChart
    if type(manifold) in (PoincareBall, PoincareBallExact):
        return BallChart
    return LorentzChart if type(manifold) is Lorentz else Chart
