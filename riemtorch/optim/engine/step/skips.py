"""Count the steps at which a parameter had points skipped, and warn, without waiting for a device."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from riemtorch.devices import Download, is_capturing
from riemtorch.linalg.readable import can_branch_on
from riemtorch.optim.engine.params.member import Member
from riemtorch.torch_private import foreach_add_

_STEPS_BETWEEN_FETCHES = 16


class Skips:
    """Counts each parameter's steps with skipped points. The 1st, 10th, 100th, … draws a warning."""

    def __init__(self) -> None:
        self.has_pending = False
        """Whether `collect_warnings` has anything to do."""
        self._counts: Counter[Tensor] = Counter()
        self._labels: dict[Tensor, str] = {}
        self._to_warn: list[Tensor] = []
        self._on_device: dict[torch.device, _DeviceCounts] = {}

    def add(self, member: Member) -> None:
        self._labels[member.param] = member.label
        self._increase(member.param, 1)

    def add_where(self, members: Sequence[Member], flags: Tensor) -> None:
        """Count a skip for each member whose flag is set, without reading the flags from a device."""
        if can_branch_on(flags):
            for index in flags.nonzero()[:, 0].tolist():
                self.add(members[index])
        elif not flags.is_meta:
            # Many are added in one launch only if the dtypes agree.
            foreach_add_(self.counters(members), (flags.long() if len(members) > 1 else flags).unbind())

    def counters(self, members: Sequence[Member]) -> list[Tensor]:
        """Return an int64 for each member, on their device, to which that device adds the steps with a skip."""
        device = members[0].device
        self._labels |= {member.param: member.label for member in members}
        self.has_pending = True
        return self._on_device.setdefault(device, _DeviceCounts(device)).counters(members)

    def count(self, param: Tensor) -> int:
        """Return the parameter's count. Unlike the other methods, this waits for the device."""
        return self._counts[param] + sum(counts.unfetched(param) for counts in self._on_device.values())

    def collect_warnings(self) -> list[Warning]:
        """Return the warnings that are due at the end of a step."""
        for counts in self._on_device.values():
            for param, more in counts.fetch().items():
                self._increase(param, more)
        due, self._to_warn, self.has_pending = self._to_warn, [], bool(self._on_device)
        if not due:
            return []
        others = f", as have {len(due) - 1} more parameters" if len(due) > 1 else ""
        message = (
            f"{self._labels[due[0]]} has had points skipped at {self._counts[due[0]]} of its steps{others}. "
            "Their gradient was not finite or was huge, or their step would have overflowed: check the loss, "
            'or lower lr. In riemtorch.optim, nonfinite="raise" stops at the first gradient that is not finite'
        )
        return [RuntimeWarning(message)]

    def _increase(self, param: Tensor, more: int) -> None:
        old = self._counts[param]
        self._counts[param] += more
        if more and (not old or len(str(old + more)) > len(str(old))):
            self._to_warn.append(param)
            self.has_pending = True


class _DeviceCounts:
    """The counters on one device. Every few steps they are copied to the host in the background."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._steps = device, 0
        self._arrays: list[Tensor] = []
        self._totals: dict[Tensor, Tensor] = {}
        """Each parameter's counter, as a view of `_arrays`, in their order."""
        self._fetched: Counter[Tensor] = Counter()
        self._download: Download | None = None

    def counters(self, members: Sequence[Member]) -> list[Tensor]:
        if new := [member.param for member in members if member.param not in self._totals]:
            self._arrays.append(torch.zeros(len(new), dtype=torch.int64, device=self._device))
            self._totals |= zip(new, self._arrays[-1].unbind(), strict=True)
        return [self._totals[member.param] for member in members]

    def unfetched(self, param: Tensor) -> int:
        return int(self._totals.get(param, 0)) - self._fetched[param]

    def fetch(self) -> dict[Tensor, int]:
        """Return the skips that have become known since the last call."""
        if is_capturing():
            return {}
        self._steps += 1
        if self._download is None:
            if self._steps % _STEPS_BETWEEN_FETCHES == 0:
                self._download = Download(
                    torch.cat(self._arrays) if len(self._arrays) > 1 else self._arrays[0]
                )
            return {}
        if not self._download.has_arrived():
            return {}
        counts = zip(self._totals, self._download.wait().tolist(), strict=False)
        totals = Counter({param: count for param, count in counts if count})
        due, self._fetched, self._download = totals - self._fetched, totals, None
        return due
