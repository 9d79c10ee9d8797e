"""A manifold with a kernel, as a user would write them outside the package."""

from math import sqrt

import riemtorch as rt
from riemtorch.kernels import Constants, KernelGeometry, RowFormulas, register_kernel


class Shell(rt.Manifold):
    """The vectors of a given length, with the ambient metric and the retraction that rescales."""

    ndim, compact = 1, True

    def __init__(self, radius):
        super().__init__()
        self.radius = radius

    def projx(self, x):
        return self.radius * x / x.norm(dim=-1, keepdim=True)

    def proju(self, x, u):
        return u - (x * u).sum(-1, keepdim=True) / self.radius**2 * x

    egrad2rgrad = proju

    def inner(self, x, u, v=None, *, keepdim=False):
        return (u * (u if v is None else v)).sum(-1, keepdim=keepdim)

    def retr(self, x, u):
        return self.projx(x + u)


class ShellWithKernel(Shell):
    pass


def gradient(xx, along, gg, time, space):
    return 0.0, 1.0, gg


def pull(xx, space):
    return 0.0


def length(xx, u, uu):
    return sqrt((1 + u) * (1 + u) * xx + uu)


def move(xx, u, m, uu, um, space):
    shrink = space.radius / length(xx, u, uu)
    return shrink * (1 + u) - 1, shrink, 1.0, m, 0.0


def settle(yy, ym, space):
    return space.radius / sqrt(yy), ym / yy


@register_kernel(ShellWithKernel)
def describe(manifold, shape, dtype):
    return KernelGeometry(RowFormulas(gradient, pull, move, settle), Constants(radius=manifold.radius))
