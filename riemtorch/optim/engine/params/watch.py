"""Notice points that something else has written between steps, such as `load_state_dict` or an initialiser."""

from collections.abc import Iterable

from torch import Tensor

from riemtorch.optim.engine.params.member import Member
from riemtorch.torch_private import plain_attributes, version_of


class PointWatch:
    """Detects writes to parameters by their version counters and addresses, so it never waits for a device."""

    def __init__(self, members: Iterable[Member] = ()) -> None:
        self._members = [m for m in members if not (m.flat or m.param.is_meta or m.param.is_inference())]
        self._params = [member.param for member in self._members]
        self._values = [member.values for member in self._members]
        self.changes = 0
        """The number of calls that have found a write."""
        self._addresses = list(map(Tensor.data_ptr, self._values))
        self.note_own_writes()

    def note_own_writes(self) -> None:
        """Accept the current versions, after the optimizer itself has written."""
        with plain_attributes():
            self._versions = list(map(version_of, self._params))

    def flag_foreign_writes(self) -> None:
        """Mark the parameters that something else has written, so that they are checked for lying on their manifold."""
        versions, addresses = list(map(version_of, self._params)), list(map(Tensor.data_ptr, self._values))
        if versions != self._versions or addresses != self._addresses:
            for i, member in enumerate(self._members):
                member.needs_point_check |= (versions[i], addresses[i]) != (
                    self._versions[i],
                    self._addresses[i],
                )
            self._versions, self._addresses, self.changes = versions, addresses, self.changes + 1
