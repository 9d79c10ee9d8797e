"""Low rank plus diagonal."""

import math

import torch
from torch import Tensor

from riemtorch.linalg.inverses import inverse
from riemtorch.linalg.matrices import identity_like
from riemtorch.optim.engine import Randomness, State
from riemtorch.optim.psgd.group import LieGroup, Step, register_group

_STARTING_NORM = math.sqrt(0.1)
_BALANCE_RATE = 0.1


@register_group("lra")
class LowRank(LieGroup):
    """Q = (I + UV')·diag(d), with U and V of `rank` columns. It captures a few extreme curvatures.

    With a = Qh, b = Q'⁻¹v and D = aa' - bb', a fit moves d and then, by a coin, U or V:

        d ← d - s·(h·Ph - v·P⁻¹v)·d      U ← U - s·DV(I + V'U)      V ← V - s·(I + VU')DU

    Only a rank × rank system is solved.

    Args:
        layout: The shape, dtype and sparsity of the arrays.
        settings: The user's options. It reads `rank`.

    Examples:
        >>> p = rt.optim.psgd.Preconditioner(100, "lra", rank=4)
        >>> p.state["u"].shape, p.state["d"].shape  # memory is linear in the size
        (torch.Size([1, 100, 4]), torch.Size([1, 100, 1]))
    """

    flattens = True
    settings_used = ("rank",)

    def initialize(self, like: Tensor, randomness: Randomness) -> State:
        size = math.prod(self.layout.shape)
        state = {"d": like.new_ones(len(like), size, 1)}
        for name in ("u", "v"):
            noise = randomness.normal(like, (len(like), size, min(self.settings.rank, size)))
            state[name] = noise * (_STARTING_NORM / _norm(noise))
        return state | {f"bound_{name}": torch.zeros_like(like) for name in ("d", "u", "v")}

    def apply(self, state: State, g: Tensor) -> Tensor:
        left, right, d = state["u"], state["v"], state["d"]
        return (
            d
            * _identity_plus_low_rank(
                right, left, _identity_plus_low_rank(left, right, d * g.reshape(d.shape))
            )
        ).reshape(g.shape)

    def fit(self, state: State, v: Tensor, h: Tensor, step: Step) -> State:
        d, (left, right) = state["d"], _balanced(state["u"], state["v"])
        v, h = v.reshape(d.shape), h.reshape(d.shape)
        core = right.mT @ left + identity_like(left)
        core_inverse = inverse(core)  # for Woodbury's identity
        a, b = _identity_plus_low_rank(left, right, d * h), v / d
        b = b - right @ (core_inverse.mT @ (left.mT @ b))
        of_h, of_v = (
            h * d * _identity_plus_low_rank(right, left, a),
            v / d * (b - left @ (core_inverse @ (right.mT @ b))),
        )
        size, bound = step.size(state["bound_d"], of_h.abs().amax((1, 2)) + of_v.abs().amax((1, 2)))
        fitted = {"d": d * (1 - size[:, None, None] * (of_h - of_v)), "bound_d": bound, "u": left, "v": right}

        name, other = ("u", right) if step.randomness.coin(0.5) else ("v", left)
        along_a, along_b = other.mT @ a, other.mT @ b
        bound = _norm(a) * _norm(other @ along_a) + _norm(b) * _norm(other @ along_b)
        size, fitted[f"bound_{name}"] = step.size(state[f"bound_{name}"], bound.flatten())
        change = size[:, None, None] * (a * along_a.mT - b * along_b.mT)
        fitted[name] = fitted[name] - (
            change @ core if name == "u" else _identity_plus_low_rank(right, left, change)
        )
        return state | fitted


def _norm(matrix: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrix, dim=(1, 2), keepdim=True)


def _identity_plus_low_rank(left: Tensor, right: Tensor, x: Tensor) -> Tensor:
    """Return (I + left·right')·x."""
    return torch.baddbmm(x, left, right.mT @ x)


def _balanced(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Return U and V with nearly the same UV' but with U'U nearer to V'V, so that neither drifts toward overflow."""
    tiny = torch.finfo(left.dtype).tiny
    gain = (_norm(right).clamp_min(tiny) / _norm(left).clamp_min(tiny)).sqrt()
    left, right = left * gain, right / gain
    k = _BALANCE_RATE * (left.mT @ left - right.mT @ right) / (2 * _norm(left).square()).clamp_min(tiny)
    second_order = k @ k / 2
    return torch.baddbmm(left, left, second_order - k), torch.baddbmm(right, right, second_order + k)
