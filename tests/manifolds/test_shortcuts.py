"""A built-in formula that skips a method gives way in a subclass that replaces that method."""

import pytest
import torch

import riemtorch as rt


class Halving:
    def transp(self, x, y, v, **options):
        return super().transp(x, y, v, **options) / 2


@pytest.mark.parametrize(
    ("parent", "options"),
    [
        (rt.Sphere, {}),
        (rt.Sphere, {"radius": 2.0}),
        (rt.EuclideanStiefel, {"retraction": "cayley", "radius": 2.0}),
        (rt.Grassmann, {}),
        (rt.Oblique, {}),
        (rt.Lorentz, {}),
    ],
)
def test_a_mixins_transport_is_used_even_through_super(parent, options):
    class Mixed(Halving, parent):
        pass

    class Forwarding(Mixed):
        def retr_transp(self, x, u, v):
            return super().retr_transp(x, u, v=v)

    plain = parent(**options)
    x = plain.random(4, 3, dtype=torch.float64).as_subclass(torch.Tensor)
    u, v = (plain.proju(x, torch.randn_like(x)) / 10 for _ in range(2))
    y = plain.retr(x, u)
    for kind in Mixed, Forwarding:
        torch.testing.assert_close(kind(**options).retr_transp(x, u, v), (y, plain.transp(x, y, v) / 2))


def test_a_distance_follows_a_subclass_that_borrows_the_formula():
    class Doubled(rt.Oblique):
        dist2 = rt.Oblique.dist2

        def logmap(self, x, y):
            return 2 * super().logmap(x, y)

    x, y = rt.Oblique().random(2, 4, 3, dtype=torch.float64)
    torch.testing.assert_close(Doubled().dist(x, y), 2 * rt.Oblique().dist(x, y))
    torch.testing.assert_close(Doubled().dist2(x, y), 4 * rt.Oblique().dist2(x, y))
