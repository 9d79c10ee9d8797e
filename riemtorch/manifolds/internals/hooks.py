"""What optimizers, layers and parameters ask of a manifold, beyond its public methods."""

import re
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from riemtorch.linalg.matrices import at_least_float32
from riemtorch.linalg.noise import seeded_noise
from riemtorch.manifolds.checks import Checks
from riemtorch.manifolds.internals.arguments import Device, Size, as_shape
from riemtorch.manifolds.internals.following import follow, unfollow
from riemtorch.manifolds.internals.operations import guard_operations
from riemtorch.manifolds.internals.subclasses import bind_shortcuts, refuse_renamed_hooks


class EngineHooks(Checks, nn.Module):
    """The internal base class of `Manifold`. Any part of riemtorch may call these private members.

    Each default follows from the public methods, so a user's manifold needs none of them. A built-in
    manifold replaces one where it knows a cheaper formula, or must ask the manifolds that it is made of.
    """

    _is_riemtorch_manifold: ClassVar[bool] = True
    _no_matrix_products: ClassVar[bool] = True
    """Whether the operations of this very class have no float32 matrix product of their own."""
    _revision: ClassVar[int] = 0
    """Counts the times that loading has changed any manifold's fixed settings, which optimizers then read again."""

    # `Manifold` defines these.
    name: str
    compact: bool
    settings: ClassVar[tuple[str, ...]]
    projx: Callable[..., Tensor]
    egrad2rgrad: Callable[..., Tensor]
    to_frame: Callable[..., Tensor]
    from_frame: Callable[..., Tensor]
    _defines: Callable[..., bool]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        refuse_renamed_hooks(cls)
        if "name" not in vars(cls):
            cls.name = cls.__name__
        bind_shortcuts(cls)
        guard_operations(cls)

    # Settings, and which manifolds are alike.

    def __setattr__(self, name: str, value: Any) -> None:
        is_set = name in vars(self) or isinstance(getattr(type(self), name, None), property)
        if name in self.settings and is_set and name not in self._parameters:
            raise AttributeError(
                f"{name} is fixed, since points and optimizer state depend on it: make a new {self.name}"
            )
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self.settings)

    @property
    def _stacking_key(self) -> Hashable:
        """A key that is equal for two manifolds only if their parameters can be stacked into one step.

        A class that does not list its own `settings` may hide some, so its instances all differ.
        """
        if "settings" not in vars(type(self)) or self.learnable:
            return self
        return self._settings_key()

    def _settings_key(self) -> Hashable:
        """Return the `_stacking_key` of a manifold that lists its settings and learns none."""
        return (type(self), *(getattr(self, name) for name in self.settings))

    def _shares_points_with(self, other: Any) -> bool:
        """Return whether points made on this manifold can be meant for `other`, which may retract in another way."""
        is_related = isinstance(other, type(self)) or isinstance(self, type(other))
        return self._is_flat or (is_related and _without_retraction(self) == _without_retraction(other))

    # Steps.

    @property
    def _is_flat(self) -> bool:
        """Whether this is no constraint at all, so that every entry is a point of its own."""
        return False

    @property
    def _has_origin(self) -> bool:
        """Whether the length of `toward_origin` is the distance to an origin."""
        return not self.compact and self._defines("logmap", "toward_origin")

    def _velocity(self, x: Tensor, u: Tensor) -> Tensor:
        """Return the derivative at 0 of retr(x, t·u): u itself, unless tangents have units of their own."""
        return u

    def _gradient_with_square(self, x: Tensor, egrad: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return `egrad2rgrad`, and its `component_inner` if that is cheaper to compute along with it."""
        return self.egrad2rgrad(x, egrad), None

    def _widen(self, x: Tensor) -> Tensor:
        """Return half-precision points in float32, as the operations read them."""
        return at_least_float32(x)

    def _with_last(self, dim: int, rank: int) -> Self:
        """Return this manifold for points of `rank` axes whose axis `dim` has been moved to the end.

        A batch of curvatures must move its own axis too.
        """
        return self

    # Frames: the coordinates that `to_frame` gives a tangent.

    @property
    def _has_frame(self) -> bool:
        """Whether `to_frame` is known to be an isometry."""
        return self._defines("from_frame")

    @property
    def _frames_are_tangents(self) -> bool:
        """Whether the isometry `to_frame` is the identity."""
        return self._has_frame and not self._defines("to_frame")

    def _egrad2frame(self, x: Tensor, u: Tensor) -> Tensor:
        """Return the gradient in frame coordinates: the transpose of `from_frame` applied to u."""
        if self._has_frame:
            return self.to_frame(x, self.egrad2rgrad(x, u))
        transposed = torch.func.vjp(lambda z: self.proju(x, z), torch.zeros_like(u))[1]
        return transposed(u)[0]

    def _project_frame(self, x: Tensor, z: Tensor) -> Tensor:
        """Project a plain array onto those that `_egrad2frame` can return at x."""
        if self._has_frame:
            return self.to_frame(x, self.from_frame(x, z))
        return self._egrad2frame(x, z)

    def _tangent_of(self, x: Tensor, z: Tensor) -> Tensor:
        """Return `from_frame` of a z that is known to be a tangent's frame, and so needs no projection."""
        return z if self._frames_are_tangents else self.from_frame(x, z)

    # Parameters and layers' weights.

    def _track_points(self, param: Tensor) -> None:
        """Register a parameter, so that it is projected when a learned curvature changes."""
        if self.learnable:
            follow(param)

    def _untrack_points(self, param: Tensor) -> None:
        """Undo `_track_points`."""
        unfollow(param)

    def _takes_weight_as_stored(self, shape: torch.Size, axis: int, blocks: int) -> bool:
        """Return whether `constrain` must not reshape this weight. Raise if it cannot be constrained at all."""
        return False

    def _starting_points(self, x: Tensor) -> Tensor:
        """Return the points that `constrain` makes of a weight: `projx`, unless that lands where training is slow."""
        return self.projx(x)

    def _as_blocks(self, x: Tensor) -> tuple[Any, Tensor]:
        """Return the manifold of a weight's blocks or columns and a stack of them, or else self and x."""
        return self, x

    # New points.

    def _blank(self, size: tuple[Size, ...], dtype: torch.dtype | None, device: Device) -> Tensor:
        """Return zeros of a shape and dtype that can hold points, or raise."""
        if dtype is None and not self.allows_real:
            dtype = torch.get_default_dtype().to_complex()
        device = self.device if device is None else device  # type: ignore[assignment]
        zeros = torch.zeros(as_shape(size), dtype=dtype, device=device)
        self.assert_check_point(zeros)
        return zeros

    def _fill_origin(self, zeros: Tensor, seed: int | None) -> None:
        """Write the origin into each point of `zeros`. The default projects seeded noise."""
        shape, dtype = zeros.shape[zeros.ndim - self.ndim :], torch.promote_types(zeros.dtype, torch.float64)
        noise = (
            torch.randn(shape, dtype=dtype, device="cpu")
            if seed is None
            else seeded_noise(shape, seed, dtype)
        )
        zeros.copy_(self.projx(noise.to(zeros)))


guard_operations(EngineHooks)


def _without_retraction(manifold: EngineHooks) -> str:
    """Return the manifold's class, settings and parts as text, without the choice of a retraction."""
    return re.sub(r"Exact(?=\()|retraction='\w+'", "", repr(manifold))
