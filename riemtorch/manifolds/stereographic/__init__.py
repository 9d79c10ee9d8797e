"""Spaces of constant curvature, of either sign, in stereographic coordinates."""

from riemtorch.manifolds.stereographic import math
from riemtorch.manifolds.stereographic.manifold import Stereographic, StereographicExact

__all__ = ["Stereographic", "StereographicExact", "math"]
