import pytest
import torch

import riemtorch as rt
from tests.support.catalogue import SPACES, Space, assert_close, each

NESTED = rt.ProductManifold((rt.Scaled(rt.Stiefel(), 0.6), (3, 2)), (rt.Simplex(), 3))
WITH_GEODESICS = {name: space for name, space in SPACES.items() if space.defines("expmap")}


@each("space", WITH_GEODESICS | {"nested": Space(NESTED, (9,))})
@pytest.mark.parametrize("length", [0.5, 4.0])  # the longer one passes cut points and the simplex's boundary
@torch.no_grad()
def test_the_flow_ends_with_the_derivative_of_expmap_and_is_reversible(space, length):
    manifold, x, h = space.manifold, space.random(4), 1e-5
    u = space.tangent(x, length)
    y, v = manifold.geodesic_flow(x, u)
    assert_close(y, manifold.expmap(x, u))
    difference = (manifold.expmap(x, (1 + h) * u) - manifold.expmap(x, (1 - h) * u)) / (2 * h)
    assert_close(manifold._velocity(y, v), difference, 1e-7)
    assert_close(manifold.geodesic_flow(y, -v), (x, -u), 1e-8)
