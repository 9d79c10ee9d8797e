"""Batch normalisation on any manifold with geodesics."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor, nn

from riemtorch.linalg.matrices import working_dtype
from riemtorch.linalg.noise import seeded_noise
from riemtorch.linalg.precision import full_precision
from riemtorch.linalg.readable import can_read
from riemtorch.manifolds import Manifold
from riemtorch.manifolds.formulas.charts import Normalised, chart_type
from riemtorch.manifolds.internals.arguments import Device, Size, as_shape
from riemtorch.manifolds.internals.tunable import refuse_batch
from riemtorch.nn.layer import ManifoldLayer, as_count, as_integer, as_positive, rounded
from riemtorch.tensors import ManifoldParameter, shards
from riemtorch.tensors.protocol import require_manifold
from riemtorch.tensors.tensor import narrows


class ManifoldBatchNorm(ManifoldLayer):
    """Batch normalisation for points of any manifold with geodesics.

    y = exp_b(w/√(σ² + eps) · P log_μ x), where P is parallel transport from μ to b.

    μ is the batch's Fréchet mean and σ² its mean squared distance from μ. So the output has the mean `bias`,
    a point that starts at the origin, and lies at a root mean square distance of `weight` from it. That starts
    at 1, or lower in a space too small for it. From Lou et al., "Differentiating through the Fréchet Mean" (2020),
    and for SPD matrices Brooks et al., "Riemannian batch normalization for SPD neural networks" (2019).

    An input that is off the manifold is projected.

    Args:
        shape: The shape of one sample. Axes ahead of a point's own are channels, each with its own statistics, weight
            and bias.
        manifold: A manifold with `expmap` and `logmap`.
        eps: A number added to the variance.
        momentum: The share of the way that the running statistics move toward a batch's, or None for a plain
            average. The running mean moves along a geodesic.
        affine: Whether the weight and bias are learned. If not, they are buffers.
        track_running_stats: Whether evaluation uses running statistics, and not the batch's own.
        steps: The fixed number of steps toward μ from a first estimate. It is 3 by default, and 0 for SPD matrices,
            where each takes an eigendecomposition a point. What is left of the logarithms' mean is subtracted, so the
            output has the right mean and spread for any number.
        device: The device of the parameters and buffers.
        dtype: The dtype of the parameters and buffers.

    Shape:
        Input and output are (…, *shape). All axes before `shape` are pooled, and in training they must hold two
        points at least.

    Examples:
        >>> ball = rt.PoincareBall()
        >>> y = rt.nn.ManifoldBatchNorm(3, ball)(ball.random(32, 3))
        >>> round(ball.dist0(y).square().mean().item(), 2)
        1.0
    """

    shape: tuple[int, ...]
    steps: int
    eps: float
    momentum: float | None
    affine: bool
    track_running_stats: bool
    bias: Any
    running_mean: Any
    running_var: Any
    num_batches_tracked: Any

    def __init__(
        self,
        shape: Size,
        manifold: Manifold,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        steps: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_manifold(manifold)
        refuse_batch(manifold, type(self).__name__)
        if momentum is not None and not (isinstance(momentum, Real) and 0 <= float(momentum) <= 1):
            raise ValueError(f"momentum must be from 0 to 1, or None for a plain average; got {momentum!r}")
        self.manifold, self.shape = manifold, tuple(as_count("shape", size) for size in as_shape((shape,)))
        self.eps, self.momentum = as_positive("eps", eps), momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.steps = chart_type(manifold).default_steps if steps is None else as_integer("steps", steps)
        if self.steps < 0:
            raise ValueError(f"steps must be 0 or more; got {steps}")
        if dtype is None and not manifold.allows_real:
            dtype = torch.get_default_dtype().to_complex()
        point = torch.empty(self.shape, device=device, dtype=dtype)
        manifold.assert_check_point(point)
        number = point.real.new_empty(self.shape[: point.ndim - manifold.ndim])
        if affine:
            self.weight, self.bias = nn.Parameter(number.clone()), ManifoldParameter(point.clone(), manifold)
        else:
            self.register_buffer("weight", number.clone())
            self.register_buffer("bias", point.clone())
        count = torch.zeros((), dtype=torch.long, device=device)
        for name, value in (("running_mean", point), ("running_var", number), ("num_batches_tracked", count)):
            self.register_buffer(name, value if track_running_stats else None)
        self.register_load_state_dict_post_hook(_after_loading)
        self._register_point_buffers()
        self.reset_parameters(keep_manifold=True)

    @torch.no_grad()
    def reset_running_stats(self) -> None:
        """Set the running mean to the origin, and the running variance to 1."""
        if self.running_mean is not None:
            self._place(self.running_mean, self._origin())
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def forward(self, x: Tensor) -> Tensor:
        dtype = self._checked_dtype(x)
        manifold, kind = self.manifold, chart_type(self.manifold)
        with full_precision(x.device):
            points = x.to(working_dtype(dtype)).reshape(-1, *self.shape)
            target = self._upcast(self.bias, points)
            if self.training or self.running_mean is None:
                batch = kind.normalise(manifold, points, self.steps, target, self._scale)
                if self.training and self.track_running_stats and self.running_mean is not None:
                    self._track(batch)
                y = batch.points
            else:
                here = kind(manifold, manifold.refit(self._upcast(self.running_mean, points)))
                there, u = here.carry(here.log(manifold.refit(points)), target)
                y = there.exp(self._scale(self.running_var.to(points.real.dtype).view(self._per_channel)) * u)
            return rounded(manifold, y, dtype).reshape(x.shape)

    def extra_repr(self) -> str:
        names = ("eps", "momentum", "affine", "track_running_stats", "steps")
        return ", ".join([str(self.shape), *(f"{name}={getattr(self, name)}" for name in names)])

    @property
    def _per_channel(self) -> tuple[int, ...]:
        """The shape of one number for each channel, which broadcasts against points."""
        return (*self.shape[: len(self.shape) - self.manifold.ndim], *[1] * self.manifold.ndim)

    def _scale(self, variance: Tensor) -> Tensor:
        return self.weight.view(self._per_channel) * (variance + self.eps).rsqrt()

    def _initialise(self) -> None:
        origin = self._origin()
        scale = _initial_scale(self.manifold, origin)
        shards.assign(self.weight, origin.real.new_full(self.weight.shape, scale))
        self._place(self.bias, origin)
        self.reset_running_stats()

    def _origin(self) -> Tensor:
        dtype = working_dtype(self.bias.dtype)
        return self.manifold.origin(self.shape, dtype=dtype, device=self.bias.device).detach()

    def _checked_dtype(self, x: Tensor) -> torch.dtype:
        """Check that x suits the layer, and return the result's dtype."""
        name = type(self).__name__
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} takes points in a tensor; got {type(x).__name__}")
        if x.shape[x.ndim - len(self.shape) :] != self.shape or x.ndim <= len(self.shape):
            raise ValueError(f"{name} takes batch axes and then {self.shape}; got shape {tuple(x.shape)}")
        self.manifold.assert_check_point(x)
        if (self.training or self.running_mean is None) and x.numel() < 2 * math.prod(self.shape):
            raise ValueError(
                f"{name} needs more than 1 point a channel for a batch's statistics; got shape {tuple(x.shape)}. "
                "Drop the last small batch, or use running statistics in eval mode"
            )
        if x.is_complex() != self.bias.is_complex():
            raise TypeError(f"{name} holds {self.bias.dtype} points; got {x.dtype}: make it with that dtype")
        return torch.promote_types(x.dtype, self.bias.dtype)

    def _upcast(self, point: Tensor, like: Tensor) -> Tensor:
        return (point if point.dtype == like.dtype else self.manifold._widen(point)).to(like.dtype)

    @torch.no_grad()
    def _track(self, batch: Normalised) -> None:
        """Move the running statistics toward the batch's, unless those are not finite."""
        variance, count = batch.variance, len(batch.points)
        finite = variance.isfinite()
        self.num_batches_tracked.add_(finite.any())
        if self.momentum == 0:
            return
        share = 1 / self.num_batches_tracked.to(variance.dtype) if self.momentum is None else self.momentum
        mean = batch.blend(self._upcast(self.running_mean, batch.points), share)
        mean = rounded(self.manifold, mean, self.running_mean.dtype)
        self.running_mean.copy_(torch.where(finite, mean, self.running_mean))
        stored = self.running_var.view(self._per_channel)
        moved = stored + share * (variance * (count / (count - 1)) - stored)
        stored.copy_(torch.where(finite, moved, stored))

    def _point_buffers(self) -> dict[str, Tensor]:
        return {
            name: own for name, own in self.named_buffers(recurse=False) if name in ("bias", "running_mean")
        }

    def _register_point_buffers(self) -> None:
        """Have the buffers refitted after each step of a learned curvature, as parameters are."""
        if self.manifold.learnable:
            for points in self._point_buffers().values():
                vars(points)["manifold"] = self.manifold
                self.manifold._track_points(points)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self._point_buffers()
        super()._apply(fn, recurse)
        for name, points in self._point_buffers().items():
            # torch has rounded each entry by itself, which can leave a ball, or overflow.
            if narrows(before[name].dtype, points.dtype) and not (points.is_meta or before[name].is_meta):
                with torch.no_grad():
                    self._place(points, before[name].to(points.device))
        self._register_point_buffers()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register_point_buffers()


@torch.no_grad()
def _after_loading(layer: ManifoldBatchNorm, _: Any) -> None:
    """Project the points that loading into a narrower dtype has rounded off the manifold."""
    manifold = layer.manifold
    for points in [*layer._point_buffers().values(), *[layer.bias] * layer.affine]:
        if shards.is_sharded(points) or not can_read(points):
            continue
        if points.isfinite().all() and not manifold.check_point_on_manifold(points):
            layer._place(points, manifold.refit(points.to(working_dtype(points.dtype))))
    layer._register_point_buffers()


def _initial_scale(manifold: Manifold, origin: Tensor) -> float:
    """Return the first of 1, 1/2, 1/4, … such that geodesics three times as long are still shortest paths.

    Points beyond that would wrap around, and pull the output's mean from the bias.
    """
    point = origin.reshape(-1, *origin.shape[origin.ndim - manifold.ndim :])[0]
    noise = seeded_noise((8, *point.shape), 0, point.dtype).to(point.device)
    u = manifold.proju(point, noise)
    u = 3 * u / manifold.norm(point, u, keepdim=True).clamp_min(torch.finfo(u.dtype).tiny)
    scale = 1.0
    for _ in range(30):
        try:
            error = manifold.norm(
                point, manifold.logmap(point, manifold.expmap(point, scale * u)) - scale * u
            )
            if (error < 0.1 * scale).all():
                break
        except NotImplementedError as missing:
            raise TypeError(f"ManifoldBatchNorm needs a manifold with geodesics, but {missing}") from None
        except ValueError:  # a logmap that iterates has found no geodesic
            pass
        scale /= 2
    return scale
