"""An optimizer's own random numbers."""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from riemtorch.devices import upload
from riemtorch.linalg.matrices import working_dtype

_MOST_FROM_THE_HOST = 2**20
_HASHED_ON_A_CPU, _HASHED_ON_A_DEVICE = 2**16, 2**24  # at a time: for the cache, and to bound the temporaries
# The constants of SplitMix64 (Steele, Lea and Flood 2014), as signed integers.
_GAMMA, _MIXERS = (
    0x9E3779B97F4A7C15 - 2**64,
    ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)),
)


class Randomness:
    """A stream of random numbers that a few integers determine.

    Those integers are its whole state, so it resumes from plain data on any device, is the same on
    every replica and device, and neither reads nor disturbs torch's global generator.

    Args:
        *key: The integers, such as a seed and a step count.

    Examples:
        >>> from riemtorch.optim.engine import Randomness
        >>> like = torch.empty(3)
        >>> torch.equal(Randomness(0, 7).normal(like), Randomness(0, 7).normal(like))
        True
    """

    def __init__(self, *key: int) -> None:
        self._key, self._draws = key, 0
        self._generator: torch.Generator | None = None

    def coin(self, probability: float) -> bool:
        """Return True with this probability. It is drawn on the host, so branching on it waits for no device."""
        return self._next_integer() < probability * 2**63

    def normal(self, like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """Return standard normal numbers with the dtype, device and by default the shape of `like`.

        torch's generators differ between devices. So small arrays are drawn on the host and uploaded, and large
        ones are computed on the device by hashing each entry's position.
        """
        size = torch.Size(like.shape if shape is None else shape)
        if like.is_meta:
            return like.new_empty(size)
        if size.numel() > _MOST_FROM_THE_HOST:
            return _hashed_normal(self._next_integer(), like.new_empty(size))
        if self._generator is None:
            self._generator = torch.Generator("cpu").manual_seed(self._next_integer())
        numbers = torch.empty(size, dtype=like.dtype, device="cpu").normal_(generator=self._generator)
        return upload(numbers, like.device)

    def _next_integer(self) -> int:
        self._draws += 1
        digest = hashlib.blake2b(repr((self._key, self._draws)).encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little") >> 1


def _hashed_normal(seed: int, out: Tensor) -> Tensor:
    """Fill a tensor with the normal quantiles of SplitMix64's outputs. Its last shift changes only low bits."""
    reals = (torch.view_as_real(out) if out.is_complex() else out).view(-1)
    wide = working_dtype(reals.dtype)
    eps, length = torch.finfo(wide).eps, _HASHED_ON_A_CPU if out.is_cpu else _HASHED_ON_A_DEVICE
    digits = round(-math.log2(eps))
    for start in range(0, len(reals), length):
        piece = reals[start : start + length]
        z = torch.arange(start + 1, start + 1 + len(piece), device=out.device).mul_(_GAMMA).add_(seed)
        for shift, multiplier in _MIXERS:
            z.bitwise_xor_((z >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(multiplier)
        uniform = (z >> (63 - digits)).to(wide).add_(0.5).mul_(eps)  # exact, symmetric and inside (-1, 1)
        piece.copy_(uniform.erfinv_().mul_(1.0 if out.is_complex() else math.sqrt(2)))
    return out
