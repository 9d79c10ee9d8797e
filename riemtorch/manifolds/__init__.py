"""The manifolds. Leading axes are batch axes, and no method changes its arguments."""

import torch

from riemtorch.manifolds.base import Manifold
from riemtorch.manifolds.birkhoff import BirkhoffPolytope
from riemtorch.manifolds.checks.conformance import BrokenLaw, check_manifold
from riemtorch.manifolds.circle import ComplexCircle
from riemtorch.manifolds.euclidean import Euclidean
from riemtorch.manifolds.fixed_norm import FixedNorm
from riemtorch.manifolds.fixed_rank import FixedRank
from riemtorch.manifolds.formulas.mean import frechet_mean
from riemtorch.manifolds.grassmann import Grassmann
from riemtorch.manifolds.lorentz import Lorentz
from riemtorch.manifolds.lorentz import math as _lorentz_math  # noqa: F401 (it becomes `lorentz.math`)
from riemtorch.manifolds.oblique import Oblique
from riemtorch.manifolds.poincare import PoincareBall, PoincareBallExact
from riemtorch.manifolds.product import Factors, ProductManifold
from riemtorch.manifolds.psd_fixed_rank import PSDFixedRank
from riemtorch.manifolds.rotations import SpecialOrthogonal, Unitary
from riemtorch.manifolds.scaled import Scaled
from riemtorch.manifolds.siegel import BoundedDomain, UpperHalf
from riemtorch.manifolds.siegel.vvd_metrics import SiegelMetric
from riemtorch.manifolds.simplex import Simplex
from riemtorch.manifolds.spd import SymmetricPositiveDefinite
from riemtorch.manifolds.sphere import Sphere, SphereExact
from riemtorch.manifolds.sphere_projection import SphereProjection, SphereProjectionExact
from riemtorch.manifolds.stereographic import Stereographic, StereographicExact
from riemtorch.manifolds.stereographic_product import StereographicProductManifold
from riemtorch.manifolds.stiefel import CanonicalStiefel, EuclideanStiefel, EuclideanStiefelExact, Stiefel
from riemtorch.manifolds.views import Reshaped
from riemtorch.tensors import ManifoldTensor

ManifoldTensor.default_manifold = Euclidean

__all__ = [
    "BirkhoffPolytope",
    "BoundedDomain",
    "BrokenLaw",
    "CanonicalStiefel",
    "ComplexCircle",
    "Euclidean",
    "EuclideanStiefel",
    "EuclideanStiefelExact",
    "FixedNorm",
    "FixedRank",
    "Grassmann",
    "Lorentz",
    "Manifold",
    "Oblique",
    "PSDFixedRank",
    "PoincareBall",
    "PoincareBallExact",
    "ProductManifold",
    "Scaled",
    "Simplex",
    "SpecialOrthogonal",
    "Sphere",
    "SphereExact",
    "SphereProjection",
    "SphereProjectionExact",
    "Stereographic",
    "StereographicExact",
    "StereographicProductManifold",
    "Stiefel",
    "SymmetricPositiveDefinite",
    "Unitary",
    "UpperHalf",
    "check_manifold",
    "frechet_mean",
]

# These hold numbers, strings, tensors and each other, and building one does nothing but compute.
_BUILT_IN = [
    kind for kind in map(globals().get, __all__) if isinstance(kind, type) and issubclass(kind, Manifold)
]
torch.serialization.add_safe_globals([*_BUILT_IN, Factors, Reshaped, SiegelMetric])
