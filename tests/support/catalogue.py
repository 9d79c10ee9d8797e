"""What the shared suites run over. A new manifold or optimizer is one line here."""

import itertools
from collections import ChainMap
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import riemtorch as rt
from riemtorch.manifolds.views import fit_to_weight


class WeightedSphere(rt.Manifold):
    """A user's manifold: only the required methods, a metric that is not the ambient one, an oblique proju."""

    ndim = 1

    def weights(self, x):
        return 1 + x**2 + torch.linspace(0, 1, x.shape[-1], dtype=x.dtype, device=x.device)

    def projx(self, x):
        return x / x.norm(dim=-1, keepdim=True)

    def proju(self, x, u):
        normal = x / self.weights(x)
        return u - (x * u).sum(-1, keepdim=True) / (x * normal).sum(-1, keepdim=True) * normal

    def egrad2rgrad(self, x, u):
        return self.proju(x, u / self.weights(x))

    def inner(self, x, u, v=None, *, keepdim=False):
        return (self.weights(x) * u * (u if v is None else v)).sum(-1, keepdim=keepdim)

    def retr(self, x, u):
        return self.projx(x + u)


class Space(NamedTuple):
    manifold: rt.Manifold
    point: tuple[int, ...]
    complex: bool = False
    invariant: Callable = lambda x: x
    """On a quotient: a map that is equal on stored points exactly if they are the same point."""

    def random(self, *batch, dtype=torch.float64):
        dtype = dtype.to_complex() if self.complex else dtype
        return self.manifold.random(*batch, *self.point, dtype=dtype).detach()

    def parameter(self, *batch, dtype=torch.float64):
        return rt.ManifoldParameter(self.random(*batch, dtype=dtype), self.manifold)

    @torch.no_grad()
    def tangent(self, x, length=0.5):
        u = self.manifold.proju(x, torch.randn_like(x))
        return u * (length / self.manifold.norm(x, u, keepdim=True))

    def defines(self, *methods):
        """Whether the optional methods among these work."""
        x = self.random()
        try:
            for name in {"expmap", "logmap", "dist", "dist2"}.intersection(methods):
                getattr(self.manifold, name)(x, 0 * x if name == "expmap" else x)
        except NotImplementedError:
            return False
        return True


def weight_space(manifold, *shape, **layout):
    fitted = fit_to_weight(manifold, torch.Size(shape), **layout)
    return Space(fitted, shape[len(shape) - fitted.ndim :])


# The longer tests of optimizers run on these, and on the user's manifold.
CORE = {
    "euclidean": Space(rt.Euclidean(), ()),
    "euclidean-vectors": Space(rt.Euclidean(1), (4,)),
    "sphere": Space(rt.Sphere(), (5,)),
    "sphere-exp": Space(rt.Sphere(retraction="exp"), (3,)),
    "sphere-filters": weight_space(rt.Sphere(), 6, 2, 3),
    "ball": Space(rt.PoincareBall(), (4,)),
    "ball-c": Space(rt.PoincareBall(c=0.3), (2,)),
    "ball-exp": Space(rt.PoincareBall(c=2.0, retraction="exp"), (3,)),
    "lorentz": Space(rt.Lorentz(), (5,)),
    "lorentz-k": Space(rt.Lorentz(k=2.5), (3,)),
    "stiefel": Space(rt.Stiefel(canonical=False), (6, 3)),
    "stiefel-canonical": Space(rt.Stiefel(), (5, 2)),
    "stiefel-square-exp": Space(rt.Stiefel(retraction="exp"), (3, 3)),
    "stiefel-wide-filters": weight_space(rt.Stiefel(), 2, 3, 2),
}
PRODUCT = rt.ProductManifold((rt.Sphere(), 3), (rt.Euclidean(), ()), (rt.Lorentz(), (2, 3)))
BUILT_IN = CORE | {
    "product": Space(PRODUCT, (10,)),
    "scaled": Space(rt.Scaled(rt.Lorentz(), 1.7), (4,)),
    "stereographic-negative": Space(rt.Stereographic(-0.5), (3,)),
    "stereographic-zero": Space(rt.Stereographic(0.0, learnable=True), (3,)),
    "stereographic-positive": Space(rt.SphereProjection(0.5), (4,)),
    "ball-learnable": Space(rt.PoincareBall(0.7, learnable=True), (3,)),
    "sphere-complex": Space(rt.Sphere(), (3,), complex=True),
    "sphere-subspace": Space(rt.Sphere(complement=torch.linspace(1, 2, 5).diag()[:, :2] + 0.5), (5,)),
    "stiefel-complex": Space(rt.Stiefel(), (3, 2), complex=True),
    "sphere-radius": Space(rt.Sphere(radius=1.7), (4,)),
    "stiefel-radius-blocks": weight_space(rt.Stiefel(radius=1.3), 3, 4, axis=1, blocks=2),
    "fixed-norm": Space(rt.FixedNorm(2), (3, 2)),
    "grassmann": Space(rt.Grassmann(), (5, 2), invariant=lambda x: x @ x.mH),
    "special-orthogonal": Space(rt.SpecialOrthogonal(), (3, 3)),
    "unitary": Space(rt.Unitary(), (2, 2), complex=True),
    "oblique": Space(rt.Oblique(), (4, 3)),
    "complex-circle": Space(rt.ComplexCircle(), (), complex=True),
    "spd": Space(rt.SymmetricPositiveDefinite(), (3, 3)),
    "spd-log-euclidean": Space(rt.SymmetricPositiveDefinite("LEM"), (3, 3)),
    "siegel-upper-half": Space(rt.UpperHalf(), (2, 2), complex=True),
    "siegel-bounded": Space(rt.BoundedDomain(), (3, 3), complex=True),
    "simplex": Space(rt.Simplex(), (4,)),
    "birkhoff": Space(rt.BirkhoffPolytope(), (4, 4)),
    "fixed-rank": Space(rt.FixedRank(5, 4, 2), (9, 2), invariant=rt.FixedRank(5, 4, 2).to_dense),
    "psd-fixed-rank": Space(rt.PSDFixedRank(5, 3), (5, 3), invariant=rt.PSDFixedRank(5, 3).to_dense),
}
# Other settings of a class that is listed before them.
SIBLINGS = {
    name
    for name, space in BUILT_IN.items()
    if space is not next(first for first in BUILT_IN.values() if type(first.manifold) is type(space.manifold))
}
# What reaches a kernel with a radius, transposed, or in pieces.
WEIGHTS = {
    "sphere-radius": Space(rt.Sphere(radius=0.3), (5,)),
    "stiefel-radius": Space(rt.Stiefel(radius=3), (7, 3)),
    "wide-radius": weight_space(rt.Stiefel(radius=0.4), 3, 19),
    "fixed-norm": Space(rt.FixedNorm(), (5,)),
    "fixed-norm-blocks": weight_space(rt.FixedNorm(2), 3, 4, axis=1, blocks=2),
    "columns": weight_space(rt.Sphere(), 4, 3, axis=1),
    "inner-filters": weight_space(rt.Sphere(), 2, 3, 2, axis=1),
    "outputs-last": weight_space(rt.Stiefel(), 3, 5, axis=1),
    "outputs-inside": weight_space(rt.Stiefel(), 2, 3, 2, axis=1),
    "blocks": weight_space(rt.Stiefel(), 8, 3, blocks=2),
    "wide-blocks": weight_space(rt.Stiefel(), 4, 3, blocks=2),
    "heads": weight_space(rt.Stiefel(), 5, 6, axis=1, blocks=2),
    "blocks-inside": weight_space(rt.Stiefel(), 2, 6, 2, axis=1, blocks=2),
    "stack-last": weight_space(rt.Stiefel(), 2, 4, 3, axis=2, blocks=3),
}
USER_DEFINED = {"user-defined": Space(WeightedSphere(), (4,))}
SPACES = BUILT_IN | USER_DEFINED


def kfac(params, **options):
    """KFAC on a model, or on bare parameters or groups as the other optimizers take them."""
    if isinstance(params, nn.Module):
        return rt.optim.KFAC(params, **options)
    return rt.optim.KFAC(nn.Module(), params=params, **options)


# A name with no dash is an optimizer, and one with a dash a variant of its options.
OPTIMIZERS = {
    "sgd": partial(rt.optim.RiemannianSGD, lr=0.1),
    "sgd-nesterov": partial(rt.optim.SparseRiemannianSGD, lr=0.02, momentum=0.8, nesterov=True),
    "adam": partial(rt.optim.RiemannianAdam, lr=0.03),
    "adam-amsgrad": partial(rt.optim.SparseRiemannianAdam, lr=0.03, betas=(0.8, 0.9), amsgrad=True),
    "adam-unfused": partial(rt.optim.RiemannianAdam, lr=0.03, fused=False),
    "psgd": partial(rt.optim.PSGD, lr=0.03),
    "psgd-diag": partial(rt.optim.PSGD, lr=0.03, preconditioner="diag", whiten="momentum"),
    "psgd-triangular": partial(rt.optim.PSGD, lr=0.03, update="triangular", momentum=0.5),
    "lamb": partial(rt.optim.LAMB, lr=0.01),
    "muon": partial(rt.optim.Muon, lr=0.03, weight_decay=0.0),
    "shampoo": partial(rt.optim.Shampoo, lr=0.1, precondition_frequency=1, statistics_beta=1.0),
    "soap": partial(rt.optim.SOAP, lr=0.03, weight_decay=0.0),
    "kfac": partial(kfac, lr=0.03, adam_lr_ratio=1.0),
}
# These couple all rows, so they take no sparse gradient.
DENSE_ONLY = {
    "psgd-dense": partial(rt.optim.PSGD, lr=0.03, preconditioner="dense"),
    "psgd-lra": partial(rt.optim.PSGD, lr=0.03, preconditioner="lra", span=False),
    "psgd-xmat": partial(rt.optim.PSGD, lr=0.03, preconditioner="xmat"),
}
VARIANTS = {name for name in OPTIMIZERS | DENSE_ONLY if "-" in name}


def each(name, table, slow=()):
    """Run a test on each entry. Those with a key in `slow` run only with `--all`."""
    cases = [
        pytest.param(*(value if "," in name else [value]), id=key, marks=[pytest.mark.slow] * (key in slow))
        for key, value in table.items()
    ]
    return pytest.mark.parametrize(name, cases)


every_space = each("space", SPACES)
every_core_space = each("space", CORE | USER_DEFINED)
every_built_in_space = each("space", BUILT_IN)
every_optimizer = each("make", OPTIMIZERS | DENSE_ONLY)
every_sparse_optimizer = each("make", OPTIMIZERS)


def every_space_with(*methods):
    return each("space", {name: space for name, space in SPACES.items() if space.defines(*methods)})


def seed_torch(seed):
    """As `torch.manual_seed`, which takes a millisecond to record the stack for each kind of device that is absent."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(seed)


def assert_close(actual, expected, tolerance=1e-11):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def sparse_rows(rows, values, shape):
    return torch.sparse_coo_tensor(torch.as_tensor(rows).long()[None], values, shape, check_invariants=False)


def twin(param):
    return rt.ManifoldParameter(param.detach().clone(), rt.manifold_of(param))


def step_with(optimizer, params, gradients):
    for param, gradient in zip(params, gradients, strict=True):
        param.grad = None if gradient is None else gradient.clone()
    optimizer.step()


def state_tensors(optimizer, param):
    return {name: value for name, value in optimizer.state[param].items() if torch.is_tensor(value)}


def every_combination(**choices):
    """Parametrize `options` over the product. A tuple of dicts lists options that go together."""
    axes = [
        values if isinstance(values, tuple) else [{name: v} for v in values]
        for name, values in choices.items()
    ]
    combinations = [dict(ChainMap(*parts)) for parts in itertools.product(*axes)]
    return pytest.mark.parametrize("options", combinations, ids=lambda o: "-".join(map(str, o.values())))


class Operations(TorchDispatchMode):
    """The names of the operations that are dispatched, but for those that only make views."""

    def __init__(self):
        super().__init__()
        self.names, self.devices = [], set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            self.names.append(operation.overloadpacket.__name__)
            self.devices |= {result.device.type} if torch.is_tensor(result) else set()
        return result


def at_radius_8(manifold):
    """A float32 table far from the origin, the same in float64, and four gradients of distances."""
    space = Space(manifold, (4,))
    origin = manifold.origin(50, 4, dtype=torch.float64)
    param = rt.ManifoldParameter(manifold.expmap(origin, space.tangent(origin, 8.0)).float(), manifold)
    wide = rt.ManifoldParameter(param.detach().double(), manifold).proj_()
    gradients = [
        torch.autograd.grad(manifold.dist(wide, space.random(50)).sum(), wide)[0].float() for _ in range(4)
    ]
    return param, wide, gradients
