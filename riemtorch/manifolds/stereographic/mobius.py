"""Möbius addition and gyration, in forms that do not cancel.

The textbook's numerator and denominator both vanish for nearby points and near the rim. Written in
p = x + y and the rooms a = 1 + k|x|² and b = 1 + k|y|², they are a·p - k|p|²·x and ab - k|p|².
"""

import torch
from torch import Tensor

from riemtorch.linalg import dot
from riemtorch.linalg.vectors import add_multiple, add_quotient
from riemtorch.manifolds.stereographic.curvature import Curvature


def fraction(curvature: Curvature, x: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the numerator and denominator of x ⊕ y, both divided by a.

    The denominator is b·cos_k² of half the distance from -x to y.
    """
    k, p = curvature.k, x + y
    pp = dot(p, p)
    share = k * pp / a
    numerator, denominator = p - share * x, b - share
    if not curvature.may_be_positive:
        return numerator, denominator
    # Near a sphere's pole x is huge, and p has lost the digits of y.
    swamped = (share > 0.25) & (pp > dot(y, y))
    numerator = torch.where(swamped, y + (1 - k * dot(y, x + p)) / a * x, numerator)
    # Between antipodes both vanish. Any direction will do, if the denominator agrees with it.
    far = 2 * share > b
    vanishes = far & (dot(numerator, numerator) == 0)
    numerator = numerator + vanishes * (torch.finfo(p.dtype).eps * (b / a).sqrt() * p).detach()
    return numerator, torch.where(
        far, dot(k * numerator, numerator) / share.masked_fill(~far, 1), denominator
    )


def add(curvature: Curvature, x: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    numerator, denominator = fraction(curvature, x, y, a, b)
    return numerator / denominator


def rotate(curvature: Curvature, x: Tensor, y: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Return gyr[y, -x]v: how parallel transport from x to y turns v."""
    k, e = curvature.k, y - x
    ee = dot(e, e)

    def turn(w: Tensor) -> Tensor:
        return torch.addcmul(dot(x, w) * e, dot(e, w), x, value=-1)

    turned, gap = turn(v), add_multiple(a * b, -k, ee)
    change = add_multiple(add_multiple(a + b, -k, ee) * turned, 2 * k, turn(turned))
    if not curvature.may_be_positive:
        return add_quotient(v, k, change, gap)
    # Toward the antipode the gap closes. The same rotation is two reflections: along the geodesic, then the chord.
    apart = k * ee > 0.25
    reflected = v
    for normal in (fraction(curvature, -x, y, a, b)[0], e):
        reflected = (
            reflected - 2 * dot(normal, reflected) / dot(normal, normal).masked_fill(~apart, 1) * normal
        )
    return torch.where(apart, reflected, v + k * change / gap.masked_fill(apart, 1))
