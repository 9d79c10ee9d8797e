"""The formulas that depend on the sign of the curvature k.

With s = √|k|, sin_k(t) is sin(st)/s, t or sinh(st)/s as k is positive, zero or negative, and so
for the other functions. Each is analytic in k·t², which gives right derivatives at k = 0 and t = 0.
"""

import math
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from riemtorch.linalg import dot, normalize, safe_sqrt, series
from riemtorch.linalg.masks import may_be_below
from riemtorch.linalg.readable import can_branch_on
from riemtorch.linalg.vectors import add_multiple
from riemtorch.manifolds.internals.tunable import Number

# Rounding to bfloat16 changes a squared norm by at most half of this share.
RIM_ROUNDING = 2 * torch.finfo(torch.bfloat16).eps
# How far inside the unit ball `projx` puts an outside vector. A step of 1e-4 is then many roundings long.
LANDING_MARGINS = {torch.float32: 4e-3, torch.float64: 1e-5}


def off_the_rim(room: Tensor, scale: float = 1.0) -> Tensor:
    """Read a point that half precision may have rounded onto the rim, or past it, as just inside.

    A vector further out is no point, and gives NaN.
    """
    if not may_be_below(room, 0):
        return room
    room = room.masked_fill(room <= -scale * RIM_ROUNDING, math.nan)
    return room.masked_fill(room <= 0, 2 * scale * boundary_margin(room.dtype))


def boundary_margin(dtype: torch.dtype) -> float:
    """Return how far inside the unit ball points are kept, so that 1 - |x|² is more than rounding error."""
    info = torch.finfo(dtype)
    return info.eps * (32 if info.bits >= 32 else 2)


def _farthest(dtype: torch.dtype) -> float:
    """Return the norm that stands for the unit sphere's pole, whose coordinates are infinite."""
    return min(1 / boundary_margin(dtype), torch.finfo(dtype).max ** 0.25)


class Curvature:
    """The curvature k and its sign: -1, 0, 1, or None where only the device knows it."""

    def __init__(self, k: Number, sign: int | None) -> None:
        self.k, self.sign = k, sign
        self.may_be_positive = sign is None or sign > 0

    @classmethod
    def of(cls, k: Number) -> "Curvature":
        """Wrap k, with its sign if the host can read it. That spares the formulas of the other sign."""
        if not isinstance(k, Tensor):
            return cls(k, 1 if k > 0 else -1 if k < 0 else 0)
        if not can_branch_on(k):
            return cls(k, None)
        return cls(k, -1 if k.max().item() < 0 else 1 if k.min().item() > 0 else None)

    def room(self, x: Tensor, scale: float = 1.0) -> Tensor:
        """Return `scale` times the room 1 + k|x|², which is 2/λ and falls to 0 at the rim of a ball."""
        room = self.exact_room(x, scale)
        return room if self.sign is not None and self.sign >= 0 else off_the_rim(room, scale)

    def exact_room(self, x: Tensor, scale: float = 1.0) -> Tensor:
        """Return `room` with no repair at the rim, for points known to be inside or to test whether they are."""
        return add_multiple(scale, self.k if scale == 1 else scale * self.k, dot(x, x))

    def choose(self, positive: Callable[[], Tensor], otherwise: Callable[[], Tensor]) -> Tensor:
        """Evaluate one of two formulas, by the sign of k. Both must be finite for any k."""
        if self.sign is None:
            return torch.where(cast(Tensor, self.k) > 0, positive(), otherwise())
        return positive() if self.sign > 0 else otherwise()

    def confine(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Scale x back to just inside the rim, or on a sphere to just short of the pole, as this dtype holds them."""
        if self._is_within_limit(x, dtype or x.dtype):
            return x.clone()
        x, square = self._against_limit(x, dtype or x.dtype)
        return x / square.clamp_min(1).sqrt()

    def project(self, x: Tensor) -> Tensor:
        """Do as `confine`, but put a vector beyond the limit where a step of ordinary length still moves it."""
        if self._is_within_limit(x, x.dtype):
            return x.clone()
        x, square = self._against_limit(x, x.dtype)
        margin, landing = boundary_margin(x.dtype), LANDING_MARGINS[x.dtype]
        in_ball, on_sphere = (1 - margin) / (1 - landing), _farthest(x.dtype) * landing
        shrink = self.choose(
            lambda: square.new_full((), on_sphere**2), lambda: square.new_full((), in_ball**2)
        )
        return x / torch.where(square > 1 + margin, square * shrink, square.clamp_min(1)).sqrt()

    def _is_within_limit(self, x: Tensor, dtype: torch.dtype) -> bool:
        """Return True if every point is known to be within the largest norm that this dtype allows.

        It is False also where finding out would wait for a device.
        """
        if self.sign == 0:
            return True
        if isinstance(self.k, Tensor) or not can_branch_on(x):
            return False
        limit = _farthest(dtype) if self.k > 0 else 1 - boundary_margin(dtype)
        return torch.linalg.vector_norm(x.detach(), dim=-1).max().item() * math.sqrt(abs(self.k)) < limit

    def _against_limit(self, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return x, shortened if it is far too long, and the square of its norm over the largest allowed."""
        inside, farthest = 1 - boundary_margin(dtype), _farthest(dtype)
        if isinstance(self.k, Tensor):
            limit = torch.where(self.k > 0, self.k.new_full((), farthest), inside)
            per_limit: Number = safe_sqrt(self.k.abs()) / limit
        else:
            per_limit = math.sqrt(abs(self.k)) / (farthest if self.k > 0 else inside)
        # Dividing by a huge entry first keeps the norm finite.
        x = x / (x.abs().amax(-1, keepdim=True) * (per_limit / 2)).detach().clamp_min(1)
        return x, dot(x, x) * per_limit**2

    def antipode(self, x: Tensor) -> Tensor:
        """Return -x/(k|x|²) on a sphere, and otherwise -x."""

        def inverted() -> Tensor:
            k = self.k.masked_fill(self.k <= 0, 1) if isinstance(self.k, Tensor) else self.k
            heading = normalize(x)
            return -heading / (k**0.5 * (k**0.5 * dot(heading, x)).clamp_min(1 / _farthest(x.dtype)))

        return self.choose(inverted, lambda: -x)

    def sin_ratio(self, square: Tensor) -> Tensor:
        """Return sin_k(t)/t, from t²."""
        return self._by_sign(square, series.sin_ratio, series.sinh_ratio)

    def tan_ratio(self, square: Tensor) -> Tensor:
        """Return tan_k(t)/t, from t²."""
        return self._by_sign(square, series.tan_ratio, series.tanh_ratio)

    def sec_squared(self, square: Tensor) -> Tensor:
        """Return 1 + k·tan_k(t)², from t². In that form it would cancel near the rim."""
        return self._by_sign(square, lambda z: series.cos(z) ** -2, lambda z: series.sech(z) ** 2)

    def arc_ratio(self, sin_squared: Tensor, cos_squared: Callable[[], Tensor]) -> Tensor:
        """Return t/sin_k(t), from sin_k(t)². Only a sphere needs the cosine, as its sine levels off."""

        def circular(z: Tensor) -> Tensor:
            steep = z < 0.5
            sine = z.masked_fill(steep, 1).sqrt()
            by_cosine = torch.atan2(sine, safe_sqrt(cos_squared())) / sine
            return torch.where(steep, series.asin_ratio(z.masked_fill(~steep, 0)), by_cosine)

        return self._by_sign(sin_squared, circular, series.asinh_ratio)

    def arc(self, sine: Tensor, cos_squared: Callable[[], Tensor]) -> Tensor:
        """Return t, from sin_k(t)."""
        if isinstance(self.k, Tensor):
            return sine * self.arc_ratio(sine.square(), cos_squared)
        if self.sign == 0:
            return sine
        if self.k == -1:  # the usual ball, which needs no scaling
            return torch.asinh(sine)
        s = math.sqrt(abs(self.k))
        return (torch.atan2(s * sine, safe_sqrt(cos_squared())) if self.k > 0 else torch.asinh(s * sine)) / s

    def arctan_ratio(self, square: Tensor) -> Tensor:
        """Return t/tan_k(t), from tan_k(t)²."""
        return self._by_sign(square, series.atan_ratio, _atanh_ratio)

    def _by_sign(
        self, square: Tensor, circular: series.EvenFunction, hyperbolic: series.EvenFunction
    ) -> Tensor:
        if self.sign == 0:
            return torch.ones_like(square)
        if self.sign is not None:
            return circular(self.k * square) if self.sign > 0 else hyperbolic(-self.k * square)
        z = self.k * square
        positive = z > 0
        return torch.where(
            positive, circular(z.masked_fill(~positive, 0)), hyperbolic(-z.masked_fill(positive, 0))
        )


def _atanh_ratio(square: Tensor) -> Tensor:
    room = off_the_rim(1 - square)
    return series.asinh_ratio(square / room) / room.sqrt()
