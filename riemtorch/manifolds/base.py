"""The manifold abstraction."""

import re
from abc import abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from riemtorch.linalg import safe_sqrt
from riemtorch.linalg.matrices import at_least_float32
from riemtorch.linalg.noise import seeded_noise
from riemtorch.manifolds.checks import Checks
from riemtorch.manifolds.formulas.connection import geodesic_acceleration
from riemtorch.manifolds.formulas.pairwise import pairwise_distances
from riemtorch.manifolds.internals.arguments import Size, as_shape
from riemtorch.manifolds.internals.following import follow, unfollow
from riemtorch.manifolds.internals.operations import guard_operations
from riemtorch.manifolds.internals.scaling import USUAL_SCALING, ScalingStorage
from riemtorch.manifolds.internals.scaling import ScalingInfo as ScalingInfo
from riemtorch.tensors import ManifoldTensor

Device = torch.device | str | int | None
Hessian = Callable[[Tensor, Tensor], Tensor]
"""From a tangent's frame, and the derivative of the Euclidean gradient along it, to the frame of the product."""


class Manifold(Checks, nn.Module):
    """A Riemannian manifold whose points fill the last `ndim` axes of a tensor.

    A subclass defines `ndim`, `projx`, `proju`, `egrad2rgrad`, `inner` and `retr`, and then runs
    under every optimizer. Everything else has a default or is optional. Its operations are given float32
    at least, and run with autocast and TF32 off.
    """

    is_riemtorch_manifold: ClassVar[bool] = True
    _no_matrix_products: ClassVar[bool] = True
    """Whether the operations of this very class have no float32 matrix product of their own."""
    compact = False
    """On a compact manifold there is no origin to decay toward."""
    settings: ClassVar[tuple[str, ...]] = ()
    """The attributes that tell instances of this very class apart; see `geometry`."""
    reversible = False
    """Whether retracting along u, and then along minus the carried u, returns to the start."""
    revision: ClassVar[int] = 0
    """Counts the times that loading has changed any manifold's fixed settings, which optimizers then read again."""

    name = "Manifold"
    """The class's name, unless the class gives another."""
    __scaling__: ClassVar[ScalingStorage] = USUAL_SCALING
    """How `Scaled` treats the methods that only some manifolds have."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = cls.__name__
        guard_operations(cls)

    @abstractmethod
    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        """The Riemannian gradient at x of a function whose Euclidean gradient is u."""

    @abstractmethod
    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        """The metric at x. v defaults to u."""

    @abstractmethod
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """The point reached from x along the tangent u, to first order at least."""

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Carry the tangent v from x to y. The default projects."""
        return self.proju(y, v)

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Retract along u and carry v to the new point."""
        y = self.retr(x, u)
        return y, self.transp(x, y, v)

    def expmap_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """`retr_transp` with the exponential map."""
        y = self.expmap(x, u)
        return y, self.transp(x, y, v)

    def geodesic_flow(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """`expmap`, and the geodesic's own tangent at its end. The default needs a parallel `transp`."""
        return self.expmap_transp(x, u, u)

    def transp_follow_retr(self, x: Tensor, u: Tensor, v: Tensor, **options: Any) -> Tensor:
        return self.retr_transp(x, u, v, **options)[1]

    def transp_follow_expmap(self, x: Tensor, u: Tensor, v: Tensor, **options: Any) -> Tensor:
        return self.expmap_transp(x, u, v, **options)[1]

    def component_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        """The metric for each factor of a product, broadcastable against u: Adam's second moment."""
        return self.inner(x, u, u if v is None else v, keepdim=True)

    def norm(self, x: Tensor, u: Tensor, *, keepdim: bool = False) -> Tensor:
        """The length of the tangent u."""
        return safe_sqrt(self.inner(x, u, u, keepdim=keepdim))

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        """The end of the geodesic that leaves x with velocity u."""
        raise NotImplementedError(f"{self!r} does not define expmap; retr approximates it")

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        """The shortest u with expmap(x, u) = y."""
        raise NotImplementedError(f"{self!r} does not define logmap")

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        """The geodesic distance."""
        return self.norm(x, self.logmap(x, y), keepdim=keepdim)

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        """The squared distance, which unlike the square of `dist` is smooth at x = y."""
        if not self.overrides(Manifold, "logmap"):
            return self.dist(x, y, keepdim=keepdim).square()
        u = self.logmap(x, y)
        return self.inner(x, u, u, keepdim=keepdim)

    def cdist(self, x: Tensor, y: Tensor) -> Tensor:
        """(…, N, M) distances between (…, N) and (…, M) points, with no temporary of N×M points."""
        return pairwise_distances(self, x, y)

    def interpolate(self, x: Tensor, y: Tensor, fraction: float) -> Tensor:
        """A point part of the way from x to y, for every pair: on their geodesic, or else the projected chord."""
        if fraction > 0.5:  # the shorter way rounds less
            x, y, fraction = y, x, 1 - fraction
        try:
            between = self.expmap(x, fraction * self.logmap(x, y))
        except NotImplementedError:
            between = x.lerp(y, fraction)
        return self.projx(between)  # or rounding errors would add up over a long average

    def velocity(self, x: Tensor, u: Tensor) -> Tensor:
        """The derivative at 0 of retr(x, t·u): u itself, unless tangents have units of their own."""
        return u

    def acc(self, x: Tensor, u: Tensor) -> Tensor:
        """The second derivative at 0 of expmap(x, t·u). The default differentiates `proju` and `inner`."""
        return geodesic_acceleration(self, x, u)

    def hessian_at(self, x: Tensor, egrad: Tensor) -> Hessian:
        """The product with the Riemannian Hessian. A solver takes many at a point, so prepare what they share.

        Along a geodesic, f'' = Hess(u, u) + <egrad, acc(u)>. Half the last term's gradient in z is added.
        """

        def bending(z: Tensor) -> Tensor:
            return (egrad.conj() * self.acc(x, self.from_frame(x, z))).real.sum() / 2

        return lambda z, response: self.egrad2frame(x, response) + torch.func.grad(bending)(z)

    def toward_origin(self, x: Tensor) -> Tensor:
        """logmap(x, origin), along which decoupled weight decay moves. Zero if compact.

        With no `logmap` it is minus the Riemannian gradient of the ambient |x|²/2.
        """
        if self.compact:
            return torch.zeros_like(x)
        if not self.overrides(Manifold, "logmap"):
            return -self.egrad2rgrad(x, x)
        origin = self.origin(x.shape[x.ndim - self.ndim :], dtype=x.dtype, device=x.device)
        return self.logmap(x, origin.expand_as(x))

    def to_frame(self, x: Tensor, u: Tensor) -> Tensor:
        """Map a tangent isometrically to a plain array. Define it with `from_frame`, or neither.

        The default pair, the identity and `proju`, is an isometry only under the ambient metric.
        Optimizers descend with it under any metric, since they read gradients by `egrad2frame`.
        """
        return u

    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        """Map a plain array to a tangent: the adjoint of `to_frame`, and its left inverse."""
        return self.proju(x, z)

    def egrad2frame(self, x: Tensor, u: Tensor) -> Tensor:
        """The gradient in frame coordinates: the transpose of `from_frame` applied to u."""
        if self.has_frame:
            return self.to_frame(x, self.egrad2rgrad(x, u))
        transposed = torch.func.vjp(lambda z: self.proju(x, z), torch.zeros_like(u))[1]
        return transposed(u)[0]

    def project_frame(self, x: Tensor, z: Tensor) -> Tensor:
        """Project a plain array onto those that `egrad2frame` can return at x."""
        if self.has_frame:
            return self.to_frame(x, self.from_frame(x, z))
        return self.egrad2frame(x, z)

    def tangent_of(self, x: Tensor, z: Tensor) -> Tensor:
        """`from_frame` for a z that is known to be a tangent's frame, and so needs no projection."""
        return z if self.frames_are_tangents else self.from_frame(x, z)

    def frame_step(self, x: Tensor, z: Tensor, carried: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """A solver's step along a tangent's frame z, which may be long, and a stack of frames carried with it."""
        u = self.from_frame(x, z)
        if carried is None:
            return self.retr(x, u), None
        y, tangents = self.retr_transp(x, u, self.tangent_of(x, carried))
        y = y[0] if y.ndim > x.ndim else y
        return y, self.to_frame(y, tangents)

    def random(
        self,
        *size: Size,
        dtype: torch.dtype | None = None,
        device: Device = None,
        generator: torch.Generator | None = None,
    ) -> ManifoldTensor:
        """Random points of this shape. The default projects Gaussian noise."""
        points = self.projx(self._blank(size, dtype, device).normal_(generator=generator))
        return ManifoldTensor(points.contiguous(), self)  # as the kernels need

    def origin(
        self, *size: Size, dtype: torch.dtype | None = None, device: Device = None, seed: int | None = 42
    ) -> ManifoldTensor:
        """One reference point, repeated to this shape. `seed` picks it where none stands out."""
        points = self._blank(size, dtype, device)
        self._fill_origin(points, seed)
        return ManifoldTensor(points, self)

    def pack_point(self, *tensors: Tensor) -> Tensor:
        """The tensor that stores a point given by its parts. Most points have one part."""
        if len(tensors) != 1:
            raise ValueError(f"a point of {self!r} is one tensor; got {len(tensors)}")
        return tensors[0]

    def unpack_tensor(self, tensor: Tensor) -> Any:
        """The inverse of `pack_point`."""
        return tensor

    def adopt(self, param: Tensor) -> None:
        """Hear of a parameter on this manifold, which must follow it if that is learned."""
        if self.learnable:
            follow(param)

    def release(self, param: Tensor) -> None:
        """Undo `adopt`."""
        unfollow(param)

    def refit(self, x: Tensor) -> Tensor:
        """Put points back on the manifold after its own parameters have moved."""
        return self.projx(x)

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Round points to a narrower dtype, in which they must remain usable."""
        return x.to(dtype)

    def widen(self, x: Tensor) -> Tensor:
        """Return half-precision points in float32, as the operations read them."""
        return at_least_float32(x)

    def for_weight(self, shape: torch.Size, axis: int = 0, blocks: int = 1) -> "Manifold":
        """This manifold, or a view of it that holds a layer's weight as `constrain` describes."""
        from riemtorch.manifolds.views import fit_to_weight  # a subclass of this class

        return fit_to_weight(self, shape, axis, blocks)

    @property
    def learnable(self) -> bool:
        """Whether the manifold has parameters of its own, such as its curvature."""
        return next(self.parameters(), None) is not None

    @learnable.setter
    def learnable(self, value: bool) -> None:
        """A subclass's constructor may note its argument of this name. The parameters still decide."""
        if type(self).__module__.startswith("riemtorch."):
            raise AttributeError(f"learnable is fixed: make a new {self.name}, or freeze its parameters")

    @property
    def device(self) -> torch.device | None:
        """That of the manifold's own tensors, or None if it has none."""
        return next((tensor.device for tensor in (*self.parameters(), *self.buffers())), None)

    @property
    def dtype(self) -> torch.dtype | None:
        return next((tensor.dtype for tensor in (*self.parameters(), *self.buffers())), None)

    @property
    def retraction_order(self) -> float:
        """To which order `retr` agrees with `expmap`: 1, 2, or inf if they are the same."""
        return 1

    @property
    def flat(self) -> bool:
        """Whether this is no constraint at all, so that every entry is a point of its own."""
        return False

    @property
    def has_frame(self) -> bool:
        """Whether `to_frame` is known to be an isometry."""
        return self.overrides(Manifold, "from_frame")

    @property
    def frames_are_tangents(self) -> bool:
        """Whether the isometry `to_frame` is the identity."""
        return self.has_frame and not self.overrides(Manifold, "to_frame")

    @property
    def has_origin(self) -> bool:
        """Whether the length of `toward_origin` is the distance to an origin."""
        return not self.compact and self.overrides(Manifold, "logmap", "toward_origin")

    @property
    def geometry(self) -> Hashable:
        """Equal for two manifolds only if either can stand in for the other.

        A class that does not list its own `settings` may hide some, so its instances all differ.
        """
        if "settings" not in vars(type(self)) or self.learnable:
            return self
        return (type(self), *(getattr(self, name) for name in self.settings))

    def may_be_relabelled(self, other: Any) -> bool:
        """Whether points made on this manifold can be meant for `other`, which may retract in another way."""
        is_kin = isinstance(other, type(self)) or isinstance(self, type(other))
        return self.flat or (is_kin and _description_of_points(self) == _description_of_points(other))

    def __setattr__(self, name: str, value: Any) -> None:
        is_set = name in vars(self) or isinstance(getattr(type(self), name, None), property)
        if name in self.settings and is_set and name not in self._parameters:
            raise AttributeError(
                f"{name} is fixed, since points and optimizer state depend on it: make a new {self.name}"
            )
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self.settings)

    def overrides(self, parent: type, *methods: str) -> bool:
        """Whether this manifold's class replaces any of these methods of `parent`."""
        return any(getattr(type(self), name) is not getattr(parent, name) for name in methods)

    def _gradient_with_square(self, x: Tensor, egrad: Tensor) -> tuple[Tensor, Tensor | None]:
        """`egrad2rgrad` for a step, with its `component_inner` if that comes cheaper than by itself."""
        return self.egrad2rgrad(x, egrad), None

    def _as_blocks(self, x: Tensor) -> tuple["Manifold", Tensor]:
        """If a point is a weight in blocks or columns, their manifold and a stack of them."""
        return self, x

    def _blank(self, size: tuple[Size, ...], dtype: torch.dtype | None, device: Device) -> Tensor:
        if dtype is None and not self.allows_real:
            dtype = torch.get_default_dtype().to_complex()
        zeros = torch.zeros(as_shape(size), dtype=dtype, device=self.device if device is None else device)
        self.assert_check_point(zeros)
        return zeros

    def _fill_origin(self, zeros: Tensor, seed: int | None) -> None:
        shape, dtype = zeros.shape[zeros.ndim - self.ndim :], torch.promote_types(zeros.dtype, torch.float64)
        noise = (
            torch.randn(shape, dtype=dtype, device="cpu")
            if seed is None
            else seeded_noise(shape, seed, dtype)
        )
        zeros.copy_(self.projx(noise.to(zeros)))


guard_operations(Manifold)


def _description_of_points(manifold: Manifold) -> str:
    """Its class, settings and parts, without the choice of a retraction."""
    return re.sub(r"Exact(?=\()|retraction='\w+'", "", repr(manifold))


def keep_or_drop(value: Tensor, keepdim: bool) -> Tensor:
    """Finish a reduction over the last axis that was computed with the axis kept."""
    return value if keepdim else value.squeeze(-1)
