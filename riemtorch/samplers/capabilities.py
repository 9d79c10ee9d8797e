"""Find out what a manifold offers a sampler, by trying it.

A subclass that changes the metric inherits frames and geodesics that are no longer right, and the
default `geodesic_flow` is right only if `transp` is parallel. No flag tells of either.
"""

import copy
from typing import NamedTuple

import torch
from torch import Tensor

from riemtorch.linalg.precision import float64_device
from riemtorch.manifolds import Manifold
from riemtorch.manifolds.views import RealPairs
from riemtorch.optim.engine.params.member import Member, as_real
from riemtorch.samplers.geometry import tangent_with_velocity

_TOLERANCE = 1e-5
_DIFFERENCE_STEP = 1e-4


class Capabilities(NamedTuple):
    """Whether a manifold has an isometric tangent frame, an exponential map and a reversible geodesic flow."""

    frame: bool
    expmap: bool
    flow: bool


def find_capabilities(member: Member) -> Capabilities:
    """Return the capabilities of a parameter's manifold. Raise if its `expmap` contradicts its metric."""
    manifold = member.manifold
    if not all(type(part).__module__.startswith("riemtorch.") for part in _parts(manifold)):
        return probe_capabilities(member)
    # The test suite probes the built-in manifolds, so only the presence of geodesics needs checking.
    geodesics = _has_expmap(manifold, member.point().new_empty(0, *member.shape[member.free_axes :]))
    return Capabilities(manifold._has_frame, geodesics, geodesics)


@torch.no_grad()
def probe_capabilities(member: Member) -> Capabilities:
    """Test the frame and the geodesics numerically, at random points in float64."""
    device = float64_device(member.device)  # the differences need its digits
    manifold = member.manifold if device == member.device else copy.deepcopy(member.manifold).to(device)
    generator = torch.Generator(device).manual_seed(0)
    x = _random_points(manifold, member.param.shape[member.free_axes :], device, generator)
    u = manifold.proju(x, torch.empty_like(x).normal_(generator=generator))
    u = u / manifold.norm(x, u, keepdim=True).clamp_min(torch.finfo(x.dtype).tiny)
    frame = manifold._has_frame and _frame_is_isometric(manifold, x, u, generator)
    if not _has_expmap(manifold, x):
        return Capabilities(frame, False, False)
    u = _shorten(manifold, x, u)
    y = manifold.expmap(x, u)
    ahead, behind = (manifold.expmap(x, u * (1 + sign * _DIFFERENCE_STEP)) for sign in (1, -1))
    tangent = tangent_with_velocity(manifold, y, (ahead - behind) / (2 * _DIFFERENCE_STEP))
    if not _agree(manifold.inner(y, tangent), manifold.inner(x, u)):
        raise ValueError(
            f"{member.label} cannot be sampled: the expmap of {manifold!r} does not keep a constant speed "
            "under its inner, so it gives no geodesics of that metric. Correct it, or leave it undefined"
        )
    end, carried = manifold.geodesic_flow(x, u)
    return Capabilities(frame, True, _agree(end, y) and _agree(carried, tangent))


def _parts(manifold: Manifold) -> list[Manifold]:
    return [part for part in manifold.modules() if isinstance(part, Manifold)]


def _random_points(
    manifold: Manifold, point: torch.Size, device: torch.device, generator: torch.Generator
) -> Tensor:
    """Draw two points, since the parameter's own may be special or badly conditioned."""
    dtype = torch.float64
    if isinstance(manifold, RealPairs):
        manifold, dtype = manifold.base, torch.complex128
    return as_real(manifold.random(2, *point, dtype=dtype, device=device, generator=generator).detach())


def _has_expmap(manifold: Manifold, x: Tensor) -> bool:
    try:
        manifold.expmap(x, torch.zeros_like(x))
    except NotImplementedError:
        return False
    return True


def _frame_is_isometric(manifold: Manifold, x: Tensor, u: Tensor, generator: torch.Generator) -> bool:
    framed = manifold.to_frame(x, u)
    z = framed + torch.empty_like(framed).normal_(generator=generator) / framed[0].numel() ** 0.5
    return _agree(manifold.from_frame(x, framed), u) and _agree(
        manifold.inner(x, u, manifold.from_frame(x, z)), (framed * z).reshape(len(x), -1).sum(-1)
    )


def _shorten(manifold: Manifold, x: Tensor, u: Tensor) -> Tensor:
    """Halve u until its geodesic is nearly straight, since finite differences lose their digits on longer ones."""
    for _ in range(40):
        if _agree(manifold.expmap(x, u) - x, manifold._velocity(x, u), 0.25):
            break
        u = u / 2
    return u


def _agree(found: Tensor, expected: Tensor, tolerance: float = _TOLERANCE) -> bool:
    return bool((found - expected).norm() <= tolerance * expected.norm())
