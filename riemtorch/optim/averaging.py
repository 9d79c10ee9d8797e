"""Averaging functions for `torch.optim.swa_utils.AveragedModel` that keep points on their manifolds."""

import copy
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from riemtorch.linalg.matrices import at_least_float32
from riemtorch.linalg.precision import full_precision
from riemtorch.tensors import manifold_of, shards

MultiAverage = Callable[[Sequence[Tensor], Sequence[Tensor], Tensor | int], None]


def get_ema_multi_avg_fn(model: nn.Module, decay: float = 0.999) -> MultiAverage:
    """Return a `multi_avg_fn` for `AveragedModel` that keeps an exponential moving average on the manifolds.

    Args:
        model: The model that is averaged. `AveragedModel` passes on tensors that have lost their manifolds, so
            they are looked up here.
        decay: Each update moves an averaged point 1 - decay of the way to the model's.

    Examples:
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> model.weight = rt.ManifoldParameter(torch.tensor([[1.0, 0.0]]), manifold=rt.Sphere())
        >>> average = rt.optim.get_ema_multi_avg_fn(model, decay=0.9)
        >>> ema = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=average)
        >>> ema.update_parameters(model)
        >>> model.weight.data = torch.tensor([[0.0, 1.0]])
        >>> ema.update_parameters(model)
        >>> [round(w, 3) for w in ema.module.weight[0].tolist()]  # 9° along the quarter circle
        [0.988, 0.156]
    """
    if not isinstance(decay, Real) or not 0 <= decay <= 1:
        raise ValueError(f"decay must be a number in [0, 1]; got {decay!r}")
    return _Average(model, float(decay))


def get_swa_multi_avg_fn(model: nn.Module) -> MultiAverage:
    """Return a `multi_avg_fn` for `AveragedModel` that weighs all models equally, on the manifolds.

    The n-th model moves each averaged point 1/n of the way to its own.

    Args:
        model: The model that is averaged, in which the tensors' manifolds are looked up.

    Examples:
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> model.weight = rt.ManifoldParameter(torch.tensor([[1.0, 0.0]]), manifold=rt.Sphere())
        >>> swa = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=rt.optim.get_swa_multi_avg_fn(model))
        >>> swa.update_parameters(model)
        >>> model.weight.data = torch.tensor([[0.0, 1.0]])
        >>> swa.update_parameters(model)
        >>> [round(w, 3) for w in swa.module.weight[0].tolist()]  # still of length 1
        [0.707, 0.707]
    """
    return _Average(model, None)


class _Average:
    """The `multi_avg_fn` of an averaged model.

    It is called once for each device and dtype, and identifies tensors by their order in the model.
    """

    def __init__(self, model: nn.Module, decay: float | None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"the first argument is the model that is averaged, which knows the manifolds; got {model!r}"
            )
        params = set(model.parameters())
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if (manifold := manifold_of(tensor)) is not None and not params.issuperset(manifold.parameters()):
                raise ValueError(
                    f"{name} is on {manifold!r}, whose own parameters would not be averaged: "
                    "make the manifold a submodule of the model"
                )
        self._model, self._decay = model, decay
        self._masters: dict[Tensor, Tensor] = {}
        """Half precision would round small moves away, so its true averages are kept in float32."""
        self._averages: dict[Tensor, Tensor] = {}
        self._due: set[Tensor] = set()
        """The parameters that the current update has not passed in yet."""
        self._waiting: dict[Tensor, Tensor] = {}

    @torch.no_grad()
    def __call__(self, averages: Sequence[Tensor], values: Sequence[Tensor], count: Tensor | int) -> None:
        if isinstance(averages, Tensor):
            raise TypeError("give this function to AveragedModel as multi_avg_fn=, not as avg_fn=")
        fraction = 1 / (int(count) + 1) if self._decay is None else 1 - self._decay
        sources = self._identify(averages)
        if not self._due and isinstance(sources[0], nn.Parameter):
            self._due = set(self._model.parameters())
        self._due.difference_update(sources)
        self._averages.update(zip(sources, averages, strict=True))
        for source, value in zip(sources, values, strict=True):
            manifold = manifold_of(source)
            if manifold is not None and manifold.learnable:
                self._waiting[source] = (
                    value  # it needs the averaged curvature, which may come in a later call
                )
            else:
                self._move(source, value, fraction)
        while self._waiting and not self._due:
            self._move(*self._waiting.popitem(), fraction)

    def _identify(self, averages: Sequence[Tensor]) -> list[Tensor]:
        """Return the model's tensors that these averages belong to, whatever `device` and `use_buffers` were."""
        first, shapes = averages[0], [average.shape for average in averages]
        params = list(self._model.parameters())
        for tensors in (params, [*params, *self._model.buffers()]):
            alike = [tensor for tensor in tensors if tensor.dtype == first.dtype]
            for sources in (alike, [tensor for tensor in alike if tensor.device == first.device]):
                if [source.shape for source in sources] == shapes:
                    return sources
        raise ValueError(
            f"the {first.dtype} tensors to average are not those of the model that this function "
            "was made for: give it the very model that AveragedModel is given"
        )

    def _move(self, source: Tensor, value: Tensor, fraction: float) -> None:
        average, manifold = self._averages[source], self._averaged_manifold(source)
        if not (average.is_floating_point() or average.is_complex()):
            average.copy_(value)  # a count or a mask has no average
            return
        if manifold is None and average.dtype.to_real().itemsize >= 4:
            average.lerp_(value, fraction)
            return
        if manifold is None:
            stored, cast = average, Tensor.to
        else:
            stored, value, cast = shards.whole(average), shards.whole(value), manifold.cast
        x, y = at_least_float32(stored), at_least_float32(value)
        if (master := self._masters.get(source)) is not None:
            master = master.to(x)  # valid only while it rounds to the average, which may have been loaded
            x = torch.where(cast(master, stored.dtype) == stored, master, x)
        with full_precision(x.device):
            if manifold is None:
                moved = x.lerp(y, fraction)
            elif x.dtype != stored.dtype:
                moved = manifold.interpolate(manifold.projx(x), manifold.projx(y), fraction)
            elif manifold.learnable:
                moved = manifold.interpolate(manifold.refit(x), manifold.refit(y), fraction)
            else:
                moved = manifold.interpolate(x, y, fraction)
        if x.dtype != stored.dtype:
            self._masters[source], moved = moved, cast(moved, stored.dtype)
        shards.assign(average, moved)

    def _averaged_manifold(self, source: Tensor) -> Any:
        """Return the tensor's manifold with the averaged curvature, on the average's device, or None if it is flat."""
        manifold, device = manifold_of(source), self._averages[source].device
        if manifold is None or manifold._is_flat:
            return None
        if not manifold.learnable and manifold.device in (None, device):
            return manifold
        replaced = {id(own): nn.Parameter(shards.whole(self._averages[own])) for own in manifold.parameters()}
        return copy.deepcopy(manifold, replaced).to(device)
