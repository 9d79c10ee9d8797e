"""Two models of the Siegel space, whose points are complex symmetric matrices."""

from riemtorch.manifolds.siegel.bounded_domain import BoundedDomain
from riemtorch.manifolds.siegel.upper_half import UpperHalf
from riemtorch.manifolds.siegel.vvd_metrics import SiegelMetricType

__all__ = ["BoundedDomain", "SiegelMetricType", "UpperHalf"]
