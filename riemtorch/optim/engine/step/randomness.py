"""An optimizer's own random numbers."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor


class Randomness:
    """A stream decided by a few integers, such as a seed and a step count.

    Those integers are its whole state, so it resumes from plain data on any device, is the same on
    every replica, and neither reads nor disturbs torch's global generator.
    """

    def __init__(self, *key: int) -> None:
        self._key, self._draws = key, 0
        self._generator: torch.Generator | None = None

    def coin(self, probability: float) -> bool:
        """Tossed on the host, so that branching on it waits for no device."""
        return self._next_integer() < probability * 2**63

    def normal(self, like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """Standard normal numbers with the dtype, device and by default the shape of `like`."""
        if self._generator is None and not like.is_meta:
            self._generator = torch.Generator(like.device).manual_seed(self._next_integer())
        return like.new_empty(like.shape if shape is None else shape).normal_(generator=self._generator)

    def _next_integer(self) -> int:
        self._draws += 1
        digest = hashlib.blake2b(repr((self._key, self._draws)).encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little") >> 1
