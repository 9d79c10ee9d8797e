"""Notice points that something else has written between steps, such as `load_state_dict` or an initialiser."""

from collections.abc import Iterable

from torch import Tensor

from riemtorch.optim.engine.params.member import Member
from riemtorch.torch_private import version_of


class PointWatch:
    """It compares version counters and addresses, so no device is waited for."""

    def __init__(self, members: Iterable[Member] = ()) -> None:
        self._members = [member for member in members if not member.flat and not member.param.is_inference()]
        self._params = [member.param for member in self._members]
        self._values = [member.values for member in self._members]
        self.changes = 0
        """How often it has found any."""
        self.note_own_writes()

    def note_own_writes(self) -> None:
        self._seen = self._now()

    def flag_foreign_writes(self) -> None:
        """Have the points that were written checked again, as at their first step."""
        if self._members and (now := self._now()) != self._seen:
            for member, new, old in zip(
                self._members, zip(*now, strict=True), zip(*self._seen, strict=True), strict=True
            ):
                member.needs_point_check |= new != old and not member.param.is_meta
            self._seen, self.changes = now, self.changes + 1

    def _now(self) -> tuple[list[int], list[int]]:
        return list(map(version_of, self._params)), list(map(Tensor.data_ptr, self._values))
