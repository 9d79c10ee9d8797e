"""The hyperbolic layers under test, each with its textbook formula."""

from functools import partial

import riemtorch as rt

K = 1.6
MODELS = {
    "lorentz": partial(rt.Lorentz, K),
    "ball": partial(rt.PoincareBall, 1 / K),
    "sphere": partial(rt.Stereographic, 0.3),
    "flat": partial(rt.Stereographic, 0.0),
}
LORENTZ, BALL = MODELS["lorentz"](), MODELS["ball"]()


def points(manifold, *shape, dim=-1):
    """Points of dimension 4."""
    size = 4 + isinstance(manifold, rt.Lorentz)
    return manifold.random(*shape, size, std=0.7).detach().movedim(-1, dim).contiguous()
