"""Bring the parts of tensors to their owners, and the results back, along one axis of a mesh at a time."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist

from riemtorch.tensors.shards import Cut

_ALIGNMENT = 16  # bytes, so that a piece of a message can be viewed as any dtype

Coordinate = tuple[int, ...]


class Parcel(NamedTuple):
    """A tensor that is spread over a team."""

    part: Tensor
    """What this process has of it."""
    shape: Sequence[int]
    cuts: Sequence[Cut | None]
    """For each axis of the team. Along one with None, all have the same part."""
    owner: Coordinate


class Team:
    """Processes on a grid, with a process group along each axis. All must call each method together."""

    def __init__(self, groups: Sequence[Any]) -> None:
        self._groups = groups
        self.shape = torch.Size(map(dist.get_world_size, groups))
        self.coordinate: Coordinate = tuple(map(dist.get_rank, groups))
        self.coordinates: list[Coordinate] = list(itertools.product(*map(range, self.shape)))

    def gather(self, parcels: Sequence[Parcel]) -> list[Tensor | None]:
        """Return the whole of those that this process owns. One that nothing cuts is not copied."""
        held = [parcel.part for parcel in parcels]
        for axis in reversed(range(len(self.shape))):
            parts, pieces = self._no_messages(axis), self._no_messages(axis)
            if crossing := self._crossing(parcels, axis):
                for i, parcel, cut in crossing:
                    parts[parcel.owner[axis]] += self._runs(held[i], parcel, cut, axis)
                    if parcel.owner[axis] == self.coordinate[axis]:
                        held[i] = parcel.part.new_empty(self._shape_before(parcel, axis))
                        _deal(held[i], cut, pieces)
                _all_to_all(parts, pieces, self._groups[axis], parcels[0].part.device)
        return [own if p.owner == self.coordinate else None for p, own in zip(parcels, held, strict=True)]

    def scatter(self, parcels: Sequence[Parcel], wholes: Sequence[Tensor | None]) -> None:
        """The inverse of `gather`: overwrite every process's parts."""
        held: list[Any] = list(wholes)
        for axis, processes in enumerate(self._groups):
            parts, pieces = self._no_messages(axis), self._no_messages(axis)
            if crossing := self._crossing(parcels, axis):
                for i, parcel, cut in crossing:
                    if parcel.owner[axis] == self.coordinate[axis]:
                        _deal(held[i], cut, pieces)
                    held[i] = parcel.part
                    if any(parcel.cuts[axis + 1 :]):
                        held[i] = parcel.part.new_empty(self._shape_before(parcel, axis + 1))
                    parts[parcel.owner[axis]] += self._runs(held[i], parcel, cut, axis)
                _all_to_all(pieces, parts, processes, parcels[0].part.device)
        # Replicas come last, when the parts are smallest.
        for axis, processes in enumerate(self._groups):
            parts = self._no_messages(axis)
            for parcel in parcels:
                later = (other for other in range(axis + 1, len(self.shape)) if not parcel.cuts[other])
                if not parcel.cuts[axis] and self._is_in_line(parcel.owner, later):
                    parts[parcel.owner[axis]].append(parcel.part)
            if any(parts):
                _all_gather(parts, processes, parcels[0].part.device)

    def broadcast(self, value: Any, owner: Coordinate) -> Any:
        """Return the owner's value of a Python object."""
        box = [value]
        for axis, processes in enumerate(self._groups):
            if self._is_in_line(owner, range(axis + 1, len(self.shape))):
                dist.broadcast_object_list(box, group=processes, group_src=owner[axis])
        return box[0]

    def _crossing(self, parcels: Sequence[Parcel], axis: int) -> list[tuple[int, Parcel, Cut]]:
        """Those that travel along this axis through this process."""
        return [
            (i, parcel, cut)
            for i, parcel in enumerate(parcels)
            if (cut := parcel.cuts[axis])
            and self._is_in_line(
                parcel.owner, (other for other, by in enumerate(parcel.cuts) if other > axis or not by)
            )
        ]

    def _is_in_line(self, owner: Coordinate, axes: Any) -> bool:
        return all(owner[axis] == self.coordinate[axis] for axis in axes)

    def _shape_before(self, parcel: Parcel, axis: int) -> list[int]:
        """What the cuts of the earlier axes leave to this process."""
        shape = list(parcel.shape)
        for cut, size, rank in zip(parcel.cuts[:axis], self.shape, self.coordinate, strict=False):
            if cut:
                shape[cut.axis] = sum(map(len, cut.runs(shape[cut.axis], size, rank)))
        return shape

    def _runs(self, part: Tensor, parcel: Parcel, cut: Cut, axis: int) -> Sequence[Tensor]:
        """A part, as the pieces that `_deal` makes for this process."""
        runs = cut.runs(self._shape_before(parcel, axis)[cut.axis], self.shape[axis], self.coordinate[axis])
        return part.split(list(map(len, runs)), cut.axis) if part.numel() else ()

    def _no_messages(self, axis: int) -> list[list[Tensor]]:
        return [[] for _ in range(self.shape[axis])]


def _deal(whole: Tensor, cut: Cut, messages: list[list[Tensor]]) -> None:
    """Add to each rank's message the views of its part."""
    for rank, message in enumerate(messages):
        runs = cut.runs(whole.shape[cut.axis], len(messages), rank)
        message += [whole.narrow(cut.axis, run.start, len(run)) for run in runs]


def _all_to_all(
    sent: list[list[Tensor]], received: list[list[Tensor]], processes: Any, device: torch.device
) -> None:
    """Each has a list of tensors for each rank. They travel as bytes, so that one call serves all dtypes."""
    rank = dist.get_rank(processes)
    for source, target in zip(*(filter(Tensor.numel, side[rank]) for side in (sent, received)), strict=True):
        target.copy_(source)
    sent[rank], received[rank] = [], []
    sizes_out, sizes_in = list(map(_length, sent)), list(map(_length, received))
    outgoing, incoming = (
        torch.empty(sum(sizes), dtype=torch.uint8, device=device) for sizes in (sizes_out, sizes_in)
    )
    for source, place in _places(outgoing, itertools.chain(*sent)):
        place.copy_(source)
    dist.all_to_all_single(incoming, outgoing, sizes_in, sizes_out, processes)
    for target, place in _places(incoming, itertools.chain(*received)):
        target.copy_(place)


def _all_gather(shares: list[list[Tensor]], processes: Any, device: torch.device) -> None:
    """Give each rank's list of tensors the values that this rank has."""
    rank = dist.get_rank(processes)
    if len(shares) == 1 or not (longest := max(map(_length, shares))):
        return
    outgoing = torch.empty(longest, dtype=torch.uint8, device=device)
    incoming = list(outgoing.new_empty(len(shares), longest))
    for source, place in _places(outgoing, shares[rank]):
        place.copy_(source)
    dist.all_gather(incoming, outgoing, processes)
    for other, (share, message) in enumerate(zip(shares, incoming, strict=True)):
        for target, place in _places(message, share if other != rank else ()):
            target.copy_(place)


def _length(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors)


def _places(message: Tensor, tensors: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair each tensor with the view of the message that holds it."""
    start = 0
    for tensor in tensors:
        if tensor.numel():
            yield tensor, message[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            start += _length([tensor])
