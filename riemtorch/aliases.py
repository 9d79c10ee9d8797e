"""Import paths of geoopt, for the modules and classes that riemtorch keeps elsewhere."""

import sys
from importlib import import_module

MODULES = {
    "tensor": "tensors",
    "layers": "nn.plane_features",
    "layers.stereographic": "nn.plane_features",
    "linalg.batch_linalg": "linalg",
    "manifolds.birkhoff_polytope": "manifolds.birkhoff",
    "manifolds.symmetric_positive_definite": "manifolds.spd",
    "manifolds.siegel.siegel": "manifolds.siegel.base",
    "optim.mixin": "optim.engine.mixin",
    "optim.radam": "optim.adam",
    "optim.sparse_radam": "optim.adam",
    "optim.rsgd": "optim.sgd",
    "optim.sparse_rsgd": "optim.sgd",
    "optim.rlinesearch": "optim.solvers.conjugate",
    "samplers.base": "samplers.sampler",
}
# geoopt has these classes in these modules. Each derives from a class of the module, which therefore cannot import it.
MANIFOLDS = {
    "manifolds.stereographic": "PoincareBall PoincareBallExact SphereProjection SphereProjectionExact",
    "manifolds.product": "StereographicProductManifold",
    "manifolds.stereographic.manifold": "PoincareBall PoincareBallExact SphereProjection SphereProjectionExact",
}


def install() -> None:
    """Make each path importable. It refers to the same object as ours, so no class exists twice."""
    for path, ours in MODULES.items():
        parent, _, name = f"riemtorch.{path}".rpartition(".")
        module = sys.modules[f"riemtorch.{path}"] = import_module(f"riemtorch.{ours}")
        setattr(import_module(parent), name, module)
    for path, names in MANIFOLDS.items():
        for name in names.split():
            setattr(
                import_module(f"riemtorch.{path}"), name, getattr(import_module("riemtorch.manifolds"), name)
            )
