"""The base class of all manifolds."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from riemtorch.linalg import safe_sqrt
from riemtorch.manifolds.formulas.connection import geodesic_acceleration
from riemtorch.manifolds.formulas.pairwise import pairwise_distances
from riemtorch.manifolds.internals.arguments import Device, Size
from riemtorch.manifolds.internals.hooks import EngineHooks
from riemtorch.manifolds.internals.scaling import USUAL_SCALING, ScalingStorage
from riemtorch.manifolds.internals.scaling import ScalingInfo as ScalingInfo
from riemtorch.manifolds.internals.subclasses import overrides
from riemtorch.tensors import ManifoldTensor

Hessian = Callable[[Tensor, Tensor], Tensor]
"""From a tangent's frame, and the derivative of the Euclidean gradient along it, to the frame of the product."""


class Manifold(EngineHooks):
    """A Riemannian manifold whose points fill the last `ndim` axes of a tensor.

    A subclass defines `ndim`, `projx`, `proju`, `egrad2rgrad`, `inner` and `retr`, and then runs
    under every optimizer. Everything else has a default or is optional. `Checks` adds the tests of points
    and tangents, such as `check_point_on_manifold`.

    In every method x and y are points, u and v are tangents at x in the shape of a point, and z is a tangent's
    frame: the plain array that `to_frame` makes of it. Leading axes are batch axes, which broadcast.
    `keepdim` keeps a point's axes with size 1. No method changes its arguments. Operations are given float32
    at least, and run with autocast and TF32 off.

    A manifold is an `nn.Module`, whose constructor takes no arguments here.

    Examples:
        Positive numbers, with the metric u·v/x²:

        >>> class Positive(rt.Manifold):
        ...     ndim = 0
        ...
        ...     def projx(self, x):
        ...         return x.abs().clamp_min(1e-12)
        ...
        ...     def proju(self, x, u):
        ...         return u
        ...
        ...     def egrad2rgrad(self, x, u):
        ...         return x**2 * u
        ...
        ...     def inner(self, x, u, v=None, *, keepdim=False):
        ...         return u * (u if v is None else v) / x**2
        ...
        ...     def retr(self, x, u):
        ...         return x * torch.exp(u / x)
        >>> x = rt.ManifoldParameter(torch.tensor([1.0]), manifold=Positive())
        >>> x.sum().backward()
        >>> _ = rt.optim.RiemannianSGD([x], lr=2.0).step()
        >>> round(x.item(), 4)  # exp(-2), where a plain step would give -1
        0.1353
    """

    # ---- What a subclass must define ----

    ndim: int
    """The number of axes of one point: 1 for vectors, 2 for matrices."""

    @abstractmethod
    def projx(self, x: Tensor) -> Tensor:
        """Return a point of the manifold near the array x, or x itself if it is one."""

    @abstractmethod
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """Project the array u onto the tangent space at x. The map is linear in u and idempotent."""

    @abstractmethod
    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        """Return the Riemannian gradient at x of a function whose Euclidean gradient is u."""

    @abstractmethod
    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        """Return the inner product at x of the tangents u and v, or of u with itself."""

    @abstractmethod
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """Return the point reached from x along the tangent u, to first order at least."""

    # ---- What it may define: traits ----

    name = "Manifold"
    """The class's name, unless the class gives another."""
    settings: ClassVar[tuple[str, ...]] = ()
    """The attributes that tell instances of this very class apart. Equal instances are stacked into one step."""
    compact = False
    """Whether the manifold is compact, so that there is no origin for weight decay to move toward."""
    allows_real = True
    """Whether points may be real tensors."""
    allows_complex = False
    """Whether points may be complex tensors. The ambient product is then Re Σ conj(u)·v."""
    reversible = False
    """Whether retracting along u, and then along minus the carried u, returns to the start."""
    __scaling__: ClassVar[ScalingStorage] = USUAL_SCALING
    """How `Scaled` treats the methods that only some manifolds have."""

    @property
    def retraction_order(self) -> float:
        """To which order `retr` agrees with `expmap`: 1, 2, or inf if they are the same."""
        return 1

    # ---- What it may define: more of the geometry ----

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        """Return the end of the geodesic that leaves x with velocity u. There is no default."""
        raise NotImplementedError(f"{self!r} does not define expmap; retr approximates it")

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the shortest u with expmap(x, u) = y. There is no default."""
        raise NotImplementedError(f"{self!r} does not define logmap")

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Carry the tangent v from x to y. The default projects."""
        return self.proju(y, v)

    def geodesic_flow(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """Return `expmap`, and the geodesic's own tangent at its end. The default needs a parallel `transp`."""
        return self.expmap_transp(x, u, u)

    def to_frame(self, x: Tensor, u: Tensor) -> Tensor:
        """Map a tangent isometrically to a plain array. Define it with `from_frame`, or neither.

        The default pair, the identity and `proju`, is an isometry only under the ambient metric.
        Optimizers still descend with it under any metric.
        """
        return u

    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        """Map a plain array to a tangent: the adjoint of `to_frame`, and its left inverse."""
        return self.proju(x, z)

    def component_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        """Return `inner` for each factor of a product, broadcastable against u. Adam's second moment uses it."""
        return self.inner(x, u, u if v is None else v, keepdim=True)

    def toward_origin(self, x: Tensor) -> Tensor:
        """Return logmap(x, origin), along which decoupled weight decay moves, or zero if `compact`.

        With no `logmap` it is minus the Riemannian gradient of the ambient |x|²/2.
        """
        if self.compact:
            return torch.zeros_like(x)
        if not self._defines("logmap"):
            return -self.egrad2rgrad(x, x)
        origin = self.origin(x.shape[x.ndim - self.ndim :], dtype=x.dtype, device=x.device)
        return self.logmap(x, origin.expand_as(x))

    def interpolate(self, x: Tensor, y: Tensor, fraction: float) -> Tensor:
        """Return a point this fraction of the way from x to y: on their geodesic, or else the projected chord."""
        if fraction > 0.5:  # the shorter way rounds less
            x, y, fraction = y, x, 1 - fraction
        try:
            between = self.expmap(x, fraction * self.logmap(x, y))
        except NotImplementedError:
            between = x.lerp(y, fraction)
        return self.projx(between)  # or rounding errors would add up over a long average

    # ---- What it may define: making and rounding points ----

    def random(
        self,
        *size: Size,
        dtype: torch.dtype | None = None,
        device: Device = None,
        generator: torch.Generator | None = None,
    ) -> ManifoldTensor:
        """Return random points. The default projects Gaussian noise.

        Args:
            *size: The shape of the result: batch axes, and then those of a point.
            dtype: The result's dtype. None is that of a learned curvature or a sphere's subspace. Without one it is
                torch's default, or its complex form if points must be complex.
            device: The result's device. None is that of the manifold's own tensors, if it has any.
            generator: The source of the random numbers.
        """
        points = self.projx(self._blank(size, dtype, device).normal_(generator=generator))
        return ManifoldTensor(points.contiguous(), self)  # as the kernels need

    def origin(
        self, *size: Size, dtype: torch.dtype | None = None, device: Device = None, seed: int | None = 42
    ) -> ManifoldTensor:
        """Return one reference point, repeated to a shape.

        Args:
            *size: The shape of the result: batch axes, and then those of a point.
            dtype: The result's dtype, as in `random`.
            device: The result's device, as in `random`.
            seed: Picks the point where none stands out. With None each call draws another.
        """
        points = self._blank(size, dtype, device)
        self._fill_origin(points, seed)
        return ManifoldTensor(points, self)

    def refit(self, x: Tensor) -> Tensor:
        """Put points back on the manifold with the least change, as after a learned curvature has moved."""
        return self.projx(x)

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Round points to a narrower dtype, in which they must remain usable."""
        return x.to(dtype)

    # ---- What it may define: checks ----

    # The defaults in `Checks` follow from `ndim`, `projx` and `proju`. To replace them, define geoopt's
    # `_check_shape`, `_check_point_on_manifold` or `_check_vector_on_tangent`.

    # ---- What it may define: faster formulas for the solvers ----

    def acc(self, x: Tensor, u: Tensor) -> Tensor:
        """Return the second derivative at 0 of expmap(x, t·u). The default differentiates `proju` and `inner`."""
        return geodesic_acceleration(self, x, u)

    def hessian_at(self, x: Tensor, egrad: Tensor) -> Hessian:
        """Return a function that multiplies by a cost's Riemannian Hessian at x.

        A solver takes many products at a point, so prepare here what they share.

        Args:
            x: The point.
            egrad: The cost's Euclidean gradient at x.

        Returns:
            A function of a tangent's frame and of `egrad`'s derivative along it, which gives the product's frame.
        """

        # Along a geodesic, f'' = Hess(u, u) + <egrad, acc(u)>. Half the last term's gradient in z is added.
        def bending(z: Tensor) -> Tensor:
            return (egrad.conj() * self.acc(x, self.from_frame(x, z))).real.sum() / 2

        return lambda z, response: self._egrad2frame(x, response) + torch.func.grad(bending)(z)

    def frame_step(self, x: Tensor, z: Tensor, carried: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Take a solver's step. The default is `retr_transp` in frame coordinates.

        Args:
            x: The point.
            z: The frame of the step, which may be long.
            carried: Frames of tangents at x, stacked along a first axis, or None.

        Returns:
            The new point, and the frames of the carried tangents there.
        """
        u = self.from_frame(x, z)
        if carried is None:
            return self.retr(x, u), None
        y, tangents = self.retr_transp(x, u, self._tangent_of(x, carried))
        y = y[0] if y.ndim > x.ndim else y
        return y, self.to_frame(y, tangents)

    # ---- Conveniences, which follow from the above ----

    def norm(self, x: Tensor, u: Tensor, *, keepdim: bool = False) -> Tensor:
        """Return the length of the tangent u."""
        return safe_sqrt(self.inner(x, u, u, keepdim=keepdim))

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        """Return the geodesic distance."""
        return self.norm(x, self.logmap(x, y), keepdim=keepdim)

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        """Return the squared distance, which unlike the square of `dist` is smooth at x = y."""
        if not self._defines("logmap"):
            return self.dist(x, y, keepdim=keepdim).square()
        u = self.logmap(x, y)
        return self.inner(x, u, u, keepdim=keepdim)

    def cdist(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the (…, N, M) distances between (…, N) and (…, M) points, with no temporary of N×M points."""
        return pairwise_distances(self, x, y)

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Retract along u, and return the new point with v carried to it."""
        y = self.retr(x, u)
        return y, self.transp(x, y, v)

    def expmap_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Follow the geodesic along u, and return its end with v carried to it."""
        y = self.expmap(x, u)
        return y, self.transp(x, y, v)

    def transp_follow_retr(self, x: Tensor, u: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Return v carried to retr(x, u). The options go to `retr_transp`."""
        return self.retr_transp(x, u, v, **options)[1]

    def transp_follow_expmap(self, x: Tensor, u: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Return v carried to expmap(x, u). The options go to `expmap_transp`."""
        return self.expmap_transp(x, u, v, **options)[1]

    def pack_point(self, *tensors: Tensor) -> Tensor:
        """Return the tensor that stores a point given by its parts. Most points have one part."""
        if len(tensors) != 1:
            raise ValueError(f"a point of {self!r} is one tensor; got {len(tensors)}")
        return tensors[0]

    def unpack_tensor(self, tensor: Tensor) -> Any:
        """Return the parts of a point: the inverse of `pack_point`."""
        return tensor

    @property
    def learnable(self) -> bool:
        """Whether the manifold has parameters of its own, such as its curvature."""
        return next(self.parameters(), None) is not None

    @learnable.setter
    def learnable(self, value: bool) -> None:
        # A user's constructor may store its argument of this name. The parameters still decide.
        if type(self).__module__.startswith("riemtorch."):
            raise AttributeError(f"learnable is fixed: make a new {self.name}, or freeze its parameters")

    @property
    def device(self) -> torch.device | None:
        """The device of the manifold's own tensors, or None if it has none."""
        return next((tensor.device for tensor in (*self.parameters(), *self.buffers())), None)

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype of the manifold's own tensors, or None if it has none."""
        return next((tensor.dtype for tensor in (*self.parameters(), *self.buffers())), None)

    # ---- Internal ----

    def _defines(self, *methods: str) -> bool:
        """Return whether this manifold replaces the default of any of these optional methods."""
        return overrides(self, Manifold, *methods)
