"""Gather sharded tensors on their owners and scatter the results back, along one axis of a mesh at a time."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist

from riemtorch.tensors.shards import Cut

_ALIGNMENT = 16  # bytes, so that a piece of a message can be viewed as any dtype

Coordinate = tuple[int, ...]


class Transfer(NamedTuple):
    """A tensor that is sharded or replicated over a process grid, with the process that is to receive all of it."""

    part: Tensor
    """This process's shard."""
    shape: Sequence[int]
    cuts: Sequence[Cut | None]
    """How each axis of the grid shards the tensor, or None where it is replicated."""
    owner: Coordinate


class ProcessGrid:
    """Processes on a grid, with a process group along each axis. All must call each method together."""

    def __init__(self, groups: Sequence[Any]) -> None:
        self._groups = groups
        self.shape = torch.Size(map(dist.get_world_size, groups))
        self.coordinate: Coordinate = tuple(map(dist.get_rank, groups))
        self.coordinates: list[Coordinate] = list(itertools.product(*map(range, self.shape)))

    def gather(self, transfers: Sequence[Transfer]) -> list[Tensor | None]:
        """Return the full tensors that this process owns, and None for the others. A replicated one is not copied."""
        held = [transfer.part for transfer in transfers]
        for axis in reversed(range(len(self.shape))):
            parts, pieces = self._empty_messages(axis), self._empty_messages(axis)
            if crossing := self._crossing(transfers, axis):
                for i, transfer, cut in crossing:
                    parts[transfer.owner[axis]] += self._runs(held[i], transfer, cut, axis)
                    if transfer.owner[axis] == self.coordinate[axis]:
                        held[i] = transfer.part.new_empty(self._shape_before(transfer, axis))
                        _append_shards(held[i], cut, pieces)
                _all_to_all(parts, pieces, self._groups[axis], transfers[0].part.device)
        return [own if p.owner == self.coordinate else None for p, own in zip(transfers, held, strict=True)]

    def scatter(self, transfers: Sequence[Transfer], wholes: Sequence[Tensor | None]) -> None:
        """Undo `gather`: overwrite every process's shards from the owners' full tensors."""
        held: list[Any] = list(wholes)
        for axis, processes in enumerate(self._groups):
            parts, pieces = self._empty_messages(axis), self._empty_messages(axis)
            if crossing := self._crossing(transfers, axis):
                for i, transfer, cut in crossing:
                    if transfer.owner[axis] == self.coordinate[axis]:
                        _append_shards(held[i], cut, pieces)
                    held[i] = transfer.part
                    if any(transfer.cuts[axis + 1 :]):
                        held[i] = transfer.part.new_empty(self._shape_before(transfer, axis + 1))
                    parts[transfer.owner[axis]] += self._runs(held[i], transfer, cut, axis)
                _all_to_all(pieces, parts, processes, transfers[0].part.device)
        # Replicas come last, when the parts are smallest.
        for axis, processes in enumerate(self._groups):
            parts = self._empty_messages(axis)
            for transfer in transfers:
                later = (other for other in range(axis + 1, len(self.shape)) if not transfer.cuts[other])
                if not transfer.cuts[axis] and self._matches_owner(transfer.owner, later):
                    parts[transfer.owner[axis]].append(transfer.part)
            if any(parts):
                _all_gather(parts, processes, transfers[0].part.device)

    def broadcast(self, value: Any, owner: Coordinate) -> Any:
        """Return the owner's value of a Python object."""
        box = [value]
        for axis, processes in enumerate(self._groups):
            if self._matches_owner(owner, range(axis + 1, len(self.shape))):
                dist.broadcast_object_list(box, group=processes, group_src=owner[axis])
        return box[0]

    def _crossing(self, transfers: Sequence[Transfer], axis: int) -> list[tuple[int, Transfer, Cut]]:
        """Return the transfers that this process sends or receives along this axis, with their indices and cuts."""
        return [
            (i, transfer, cut)
            for i, transfer in enumerate(transfers)
            if (cut := transfer.cuts[axis])
            and self._matches_owner(
                transfer.owner, (other for other, by in enumerate(transfer.cuts) if other > axis or not by)
            )
        ]

    def _matches_owner(self, owner: Coordinate, axes: Any) -> bool:
        return all(owner[axis] == self.coordinate[axis] for axis in axes)

    def _shape_before(self, transfer: Transfer, axis: int) -> list[int]:
        """Return the local shape of a tensor that only the grid's earlier axes have sharded."""
        shape = list(transfer.shape)
        for cut, size, rank in zip(transfer.cuts[:axis], self.shape, self.coordinate, strict=False):
            if cut:
                shape[cut.axis] = sum(map(len, cut.runs(shape[cut.axis], size, rank)))
        return shape

    def _runs(self, part: Tensor, transfer: Transfer, cut: Cut, axis: int) -> Sequence[Tensor]:
        """Split a shard into the same pieces that `_append_shards` makes for this process."""
        runs = cut.runs(self._shape_before(transfer, axis)[cut.axis], self.shape[axis], self.coordinate[axis])
        return part.split(list(map(len, runs)), cut.axis) if part.numel() else ()

    def _empty_messages(self, axis: int) -> list[list[Tensor]]:
        return [[] for _ in range(self.shape[axis])]


def _append_shards(whole: Tensor, cut: Cut, messages: list[list[Tensor]]) -> None:
    """Append to each rank's message the views of the tensor that make up its shard."""
    for rank, message in enumerate(messages):
        runs = cut.runs(whole.shape[cut.axis], len(messages), rank)
        message += [whole.narrow(cut.axis, run.start, len(run)) for run in runs]


def _all_to_all(
    sent: list[list[Tensor]], received: list[list[Tensor]], processes: Any, device: torch.device
) -> None:
    """Send `sent[rank]` to each rank and fill `received[rank]` from it.

    They travel as bytes, so one call serves all dtypes.
    """
    rank = dist.get_rank(processes)
    for source, target in zip(*(filter(Tensor.numel, side[rank]) for side in (sent, received)), strict=True):
        target.copy_(source)
    sent[rank], received[rank] = [], []
    sizes_out, sizes_in = list(map(_padded_bytes, sent)), list(map(_padded_bytes, received))
    outgoing, incoming = (
        torch.empty(sum(sizes), dtype=torch.uint8, device=device) for sizes in (sizes_out, sizes_in)
    )
    for source, place in _message_views(outgoing, itertools.chain(*sent)):
        place.copy_(source)
    dist.all_to_all_single(incoming, outgoing, sizes_in, sizes_out, processes)
    for target, place in _message_views(incoming, itertools.chain(*received)):
        target.copy_(place)


def _all_gather(shares: list[list[Tensor]], processes: Any, device: torch.device) -> None:
    """Fill `shares[rank]` in every process with the values that it has in that rank."""
    rank = dist.get_rank(processes)
    if len(shares) == 1 or not (longest := max(map(_padded_bytes, shares))):
        return
    outgoing = torch.empty(longest, dtype=torch.uint8, device=device)
    incoming = list(outgoing.new_empty(len(shares), longest))
    for source, place in _message_views(outgoing, shares[rank]):
        place.copy_(source)
    dist.all_gather(incoming, outgoing, processes)
    for other, (share, message) in enumerate(zip(shares, incoming, strict=True)):
        for target, place in _message_views(message, share if other != rank else ()):
            target.copy_(place)


def _padded_bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors)


def _message_views(message: Tensor, tensors: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair each tensor with the view of the message that holds it."""
    start = 0
    for tensor in tensors:
        if tensor.numel():
            yield tensor, message[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            start += _padded_bytes([tensor])
