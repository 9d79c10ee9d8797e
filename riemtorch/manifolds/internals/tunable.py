"""Manifolds with one number, a curvature or a scale, that is either fixed or learned."""

import math
from collections.abc import Callable, Hashable
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from riemtorch.linalg.matrices import at_least_float32
from riemtorch.linalg.modes import expands_to
from riemtorch.linalg.precision import widest_float
from riemtorch.linalg.readable import can_branch_on
from riemtorch.linalg.transforms import is_tracked
from riemtorch.manifolds.base import Manifold
from riemtorch.manifolds.formulas.pairwise import pairwise_distances
from riemtorch.manifolds.internals.arguments import Device, Size
from riemtorch.manifolds.internals.axis import with_rank

Number = float | Tensor
_SMALLEST, _LARGEST = 1e-12, 1e12


class Encoding(NamedTuple):
    """How the number is stored. `decode` gives a valid one whatever an optimizer has made of it."""

    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor]


def _softplus(stored: Tensor) -> Tensor:
    return torch.logaddexp(stored, torch.zeros_like(stored)).clamp_min(_SMALLEST)


AS_IS = Encoding(torch.clone, torch.clone)
SOFTPLUS = Encoding(lambda value: value + torch.log(-torch.expm1(-value)), _softplus)
LOGARITHM = Encoding(torch.log, lambda stored: stored.clamp(math.log(_SMALLEST), math.log(_LARGEST)).exp())


class Tunable(Manifold):
    """The base class of manifolds with one number, such as a curvature.

    Fixed, the number is a Python float, which no cast of the module can round. Learned, it is a parameter.
    Either way it is an entry of the `state_dict`, and any of the entries in `encodings` can be loaded.
    A batch of numbers broadcasts against the points. Fixed, it is a float64 tensor that casts leave alone.
    """

    _no_matrix_products = True
    symbol: ClassVar[str]
    """The number's name in the constructor, and as a property."""
    positive: ClassVar[bool] = True
    takes_batch: ClassVar[bool] = True
    encodings: ClassVar[dict[str, Encoding]]
    """By their keys in a `state_dict`. The first is written if the number is fixed, the last if it is learned."""
    _device_marker: Tensor | None = None
    """An empty tensor that moves with the module, while that is on a device with no float64."""

    def __init__(self, value: Number, learnable: bool) -> None:
        super().__init__()
        if isinstance(value, Tensor) and value.requires_grad and not learnable:
            raise ValueError(
                f"{self.symbol} requires grad, which would be lost: pass a fixed number, with learnable=True"
            )
        device, number = value.device if isinstance(value, Tensor) else None, self._checked(value)
        self._fixed: Any = None if learnable else number
        self._key = list(self.encodings)[-1 if learnable else 0]
        if learnable:
            self._initial = number.tolist() if isinstance(number, Tensor) else number
            self.register_parameter(
                self._key, nn.Parameter(self._encoded(number).to(device, torch.get_default_dtype()))
            )
        elif isinstance(number, Tensor):
            is_float = isinstance(value, Tensor) and value.is_floating_point()
            self._place_batch(
                torch.empty(0, dtype=cast(Tensor, value).dtype if is_float else None, device=device)
            )

    def reset_parameters(self) -> None:
        """Set a learned number to the constructor's, as is needed after `to_empty`."""
        if self._fixed is None:
            with torch.no_grad():
                getattr(self, self._key).copy_(self._encoded(self._initial))

    @property
    def number(self) -> Number:
        self._raise_if_copy_changed()
        return self.encodings[self._key].decode(self._widened()) if self._fixed is None else self._fixed

    def as_tensor(self, function: Callable[[Any], Any] = lambda number: number) -> Tensor:
        """Return a function of the number, as a property gives it to users.

        One fixed number is in float64, so that it is exact. Having no axes, it still promotes no array.
        """
        value = function(self.number)
        if self._fixed is None:
            return value
        if isinstance(value, Tensor):
            return self._watch_copy(value.to(self._blank_batch.dtype, copy=True))
        dtype = torch.float64 if self._device_marker is None else torch.float32
        return self._watch_copy(torch.tensor(value, dtype=dtype, device="cpu"))

    def setting(self, name: str) -> Any:
        """Return one of the `settings`, with a fixed number as a float, and a fixed batch as nested lists."""
        if self._fixed is None or not isinstance(getattr(type(self), name, None), property):
            return getattr(self, name)
        value = self._fixed if name == self.symbol else getattr(self, name)
        return value.tolist() if isinstance(value, Tensor) else value

    def number_for(self, like: Tensor) -> Number:
        """Return the number, to compute with in the precision of `like`."""
        self._raise_if_copy_changed()
        if isinstance(self._fixed, float):
            return self._fixed
        if self._fixed is None:
            stored = self._widened()
            wide = stored.to(like.device, torch.promote_types(stored.dtype, like.real.dtype))
            number = self.encodings[self._key].decode(wide).to(like.real.dtype)
        else:
            number = self._fixed.to(like.device, like.real.dtype)
        if number.ndim and number.shape[-1] != 1:
            raise ValueError(
                f"{self.symbol} broadcasts against points, so it needs size 1 along the axis of their "
                f"coordinates, as in {self.symbol}[:, None]; with that axis last its shape is {tuple(number.shape)}"
            )
        return number

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of a batch of numbers, or () for one."""
        if isinstance(self._fixed, float):
            return ()
        return tuple((getattr(self, self._key) if self._fixed is None else self._fixed).shape)

    def _settings_key(self) -> Hashable:
        if self.batch_shape:
            return self, Manifold._revision  # loading may change the numbers
        return (type(self), *map(self.setting, self.settings))

    def _shape_problem(self, shape: torch.Size) -> str | None:
        own = self.batch_shape
        if not expands_to(own, shape):
            return f"each point needs one {self.symbol}, so its shape {own} must expand to theirs"
        return super()._shape_problem(shape)

    def _blank(self, size: tuple[Size, ...], dtype: torch.dtype | None, device: Device) -> Tensor:
        return super()._blank(size, dtype or self.dtype, device)

    def cdist(self, x: Tensor, y: Tensor) -> Tensor:
        return pairwise_distances(self._for_pairs(), x, y)

    def _for_pairs(self) -> Self:
        """Return this manifold with one more axis in its batch of numbers, to broadcast against `cdist`'s pairs."""
        if not self.batch_shape:
            return self
        if self.batch_shape[-2:] != (1, 1):
            raise ValueError(
                f"cdist pairs all points of two lists, so {self.symbol} cannot vary along them: its shape must "
                f"end in (1, 1), but is {self.batch_shape}"
            )
        number: Any = self.number
        return self._with_number(number.unsqueeze(-1))

    def _with_number(self, number: Number) -> Self:
        """Return a shallow copy with another number, for one call. The number is unchecked and keeps its gradient."""
        other = object.__new__(type(self))
        self._raise_if_copy_changed()
        other.__dict__.update(self.__dict__)
        other.__dict__["_fixed"] = plain_number(number)
        return other

    def _with_last(self, dim: int, rank: int) -> Self:
        if dim == -1 or not self.batch_shape:
            return self
        number: Any = self.number
        return self._with_number(with_rank(number, rank).movedim(dim if dim < 0 else dim - rank, -1))

    def __getattr__(self, name: str) -> Any:
        if name == vars(self).get("_key") and self._fixed is not None:
            self._raise_if_copy_changed()
            # Checkpoint tools look each key up as an attribute.
            return self._watch_copy(self._entry(self._fixed))
        return super().__getattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        self._raise_if_copy_changed()  # which also keeps the copy out of the pickle
        return super().__getstate__()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad and not self.learnable:
            raise ValueError(
                f"{self.symbol} is fixed: make it with learnable=True, and freeze it for as long as needed"
            )
        return super().requires_grad_(requires_grad)

    def extra_repr(self) -> str:
        if isinstance(self._fixed, float):
            return ", ".join(f"{name}={self.setting(name)!r}" for name in self.settings)
        if self._fixed is None:
            own = f"learnable {self.symbol}" + f" of shape {self.batch_shape}" * bool(self.batch_shape)
        else:
            values = [repr(value) for value in self._fixed.flatten().tolist()]
            shown = values if len(values) <= 6 else [*values[:3], "…", *values[-3:]]
            own = f"{self.symbol}=[{', '.join(shown)}] of shape {self.batch_shape}"
        return ", ".join(
            [own, *(f"{name}={self.setting(name)!r}" for name in self.settings if name != self.symbol)]
        )

    def _widened(self) -> Tensor:
        """Return the learned parameter in float32 at least."""
        return at_least_float32(getattr(self, self._key))

    def _checked(self, value: Any) -> Number:
        """Return a float, or for several numbers a float64 tensor on the CPU."""
        least = 0 if self.positive else -math.inf
        if isinstance(value, Real) and least < float(value) < math.inf:
            return float(value)
        if isinstance(value, (Tensor, np.ndarray, list)):
            numbers = torch.tensor(
                value if isinstance(value, list) else value.tolist(), dtype=torch.float64, device="cpu"
            )
            if numbers.numel() == 1:
                return self._checked(numbers.item())
            if self.takes_batch and numbers.numel() and ((least < numbers) & (numbers < math.inf)).all():
                if 1 not in numbers.shape:
                    raise ValueError(
                        f"a batch of {self.symbol} broadcasts against points, so it needs size 1 along the axis of "
                        f"their coordinates, as in {self.symbol}[:, None]; got shape {tuple(numbers.shape)}"
                    )
                return numbers
        raise ValueError(
            f"{self.symbol} must be one {'positive, ' * self.positive}finite number"
            f"{', or a batch of them' * self.takes_batch}; got {value!r}"
        )

    def _place_batch(self, blank: Tensor) -> None:
        """Take note of a fixed batch's dtype and device. It stays put if a device would lose its values or digits."""
        self._blank_batch = blank
        if not blank.is_meta and widest_float(blank.device) is torch.float64:
            self._fixed = self._fixed.to(blank.device)

    def _watch_copy(self, copy: Tensor) -> Tensor:
        """Return this copy of a fixed number, and remember its value.

        Writing to the copy changes nothing, so the next use of the number raises if that was tried.
        A subclass of `Tensor` could refuse at once, but a model that kept one would not compile or export.
        """
        if can_branch_on(copy):
            self.__dict__["_watched"] = copy, copy.tolist()
        return copy

    def _raise_if_copy_changed(self) -> None:
        if torch.compiler.is_compiling() or (watched := self.__dict__.pop("_watched", None)) is None:
            return
        if watched[0].requires_grad or watched[0].tolist() != watched[1]:
            raise RuntimeError(
                f"{self.symbol} of {self!r} is fixed, so a change to the tensor that was read from it has no effect: "
                "make a new manifold, with learnable=True to train it, or clone() the tensor before changing it"
            )

    def _encoded(self, number: Any) -> Tensor:
        return self.encodings[self._key].encode(torch.as_tensor(number, dtype=torch.float64, device="cpu"))

    def _entry(self, number: Number) -> Tensor:
        """Return a fixed number as its `state_dict` entry, in a dtype that the model's device has."""
        return self._encoded(number) if self._device_marker is None else self._encoded(number).float()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        moved = fn(
            torch.empty(0, dtype=torch.uint8, device="cpu")
            if self._device_marker is None
            else self._device_marker
        )
        self._device_marker = None if widest_float(moved.device) is torch.float64 else moved
        if isinstance(self._fixed, Tensor):
            self._place_batch(fn(self._blank_batch))
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._raise_if_copy_changed()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._fixed is not None:
            destination[prefix + self._key] = self._entry(self._fixed)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        for key, encoding in self.encodings.items():
            if prefix + key not in state_dict or (key == self._key and self._fixed is None):
                continue
            stored = state_dict.pop(prefix + key)
            if stored.is_meta:
                continue
            try:
                number = self._checked(encoding.decode(stored.detach().cpu().double()))
                if (shape := tuple(getattr(number, "shape", ()))) != self.batch_shape:
                    raise ValueError(
                        f"it has shape {shape}, but this manifold's {self.symbol} has {self.batch_shape}"
                    )
            except ValueError as error:
                others[-1].append(f"{prefix}{key}: {error}")
                continue
            if self._fixed is None:
                state_dict[prefix + self._key] = self._encoded(number).to(stored)
            elif not _within_rounding(number, self._fixed, stored):
                self._fixed = number.to(self._fixed) if isinstance(number, Tensor) else number
                Manifold._revision += 1
        super()._load_from_state_dict(state_dict, prefix, *others)


def plain_number(number: Number) -> Number:
    """Return a float, whose formulas are the shortest, where that loses no derivative and waits for no device."""
    if isinstance(number, Tensor) and (number.ndim or not can_branch_on(number) or is_tracked(number)):
        return number
    return float(number)


def batch_shape_of(manifold: Manifold) -> tuple[int, ...]:
    """Return the shape of a manifold's batch of curvatures, or () if it has none."""
    return manifold.batch_shape if isinstance(manifold, Tunable) else ()


def refuse_batch(manifold: Manifold, user: str) -> None:
    """Raise if the manifold has a batch of curvatures.

    Call it before moving points among the batch axes, which would part them from their curvatures.
    `user` names the caller in the message.
    """
    if batch_shape_of(manifold):
        raise ValueError(f"{user} needs one curvature for all points, but {manifold!r} has a batch of them")


def _within_rounding(loaded: Number, fixed: Number, stored: Tensor) -> bool:
    """Return whether two numbers differ only by the rounding of the stored dtype, or of float32."""
    narrow = stored.dtype if stored.is_floating_point() and stored.dtype.itemsize < 4 else torch.float32
    a, b, entry = (
        torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()
        for value in (loaded, fixed, stored)
    )
    return bool(
        ((a - b).abs() <= entry.abs().clamp_min(4) * torch.finfo(narrow).eps * a.abs().maximum(b.abs())).all()
    )
