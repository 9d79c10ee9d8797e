"""Notice when parameters have changed in a way that matters to the engine."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from riemtorch.manifolds import Manifold
from riemtorch.optim.engine.distributed.placement import ShardAddresses

_FORM = operator.attrgetter("shape", "dtype", "device")


class Signature:
    """A snapshot of many parameters' identity, manifold, shape, dtype and device, which is quick to compare."""

    def __init__(self, params: list[Tensor]) -> None:
        self._params, self._revision = list(params), Manifold._revision
        self._manifolds, self._forms = list(_manifolds(params)), list(map(_FORM, params))
        self._addresses = ShardAddresses(params)

    def matches(self, params: list[Tensor]) -> bool:
        return self.matches_but_for_memory(params) and self._addresses.unchanged()

    def matches_but_for_memory(self, params: list[Tensor]) -> bool:
        """Return the answer on which all processes agree. FSDP may move a shard on some of them alone."""
        return (
            len(params) == len(self._params)
            and self._revision == Manifold._revision
            and all(map(operator.is_, params, self._params))
            and list(_manifolds(params)) == self._manifolds
            and all(map(operator.eq, map(_FORM, params), self._forms))
        )


def _manifolds(params: list[Tensor]) -> Iterator[Any]:
    return map(getattr, params, itertools.repeat("manifold"), itertools.repeat(None))
