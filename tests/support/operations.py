"""Every operation of a manifold, and arguments for it."""


def operations(space, manifold=None):
    """Functions of two points and two tangents at the first."""
    manifold = manifold or space.manifold
    table = {
        "projx": lambda x, y, u, v: manifold.projx(x + v / 4),
        "proju": lambda x, y, u, v: manifold.proju(x, y),
        "egrad2rgrad": lambda x, y, u, v: manifold.egrad2rgrad(x, y),
        "inner": lambda x, y, u, v: manifold.inner(x, u, v),
        "norm": lambda x, y, u, v: manifold.norm(x, u, keepdim=True),
        "retr": lambda x, y, u, v: manifold.retr(x, u),
        "retr_transp": lambda x, y, u, v: manifold.retr_transp(x, u, v)[1],
        "transp": lambda x, y, u, v: manifold.transp(x, y, v),
        "expmap": lambda x, y, u, v: manifold.expmap(x, u),
        "logmap": lambda x, y, u, v: manifold.logmap(x, y),
        "dist": lambda x, y, u, v: manifold.dist(x, y),
        "dist2": lambda x, y, u, v: manifold.dist2(x, y),
        "to_frame": lambda x, y, u, v: manifold.to_frame(x, u),
    }
    return {name: operation for name, operation in table.items() if space.defines(name)}


def arguments(space, x):
    u = space.tangent(x)
    return x, space.manifold.retr(x, u).detach(), u, space.tangent(x)


def along_the_manifold(space, x, apart):
    """Points and tangents that vary smoothly with t, so that no derivative leaves the manifold."""
    manifold, (a, b, c, d, e) = space.manifold, (space.tangent(x) for _ in range(5))
    far = manifold.retr(x, apart * e).detach()

    def at(t):
        first, second = manifold.retr(x, t[0] * a), manifold.retr(far, t[1] * manifold.proju(far, b))
        return first, second, manifold.proju(first, (apart + t[2]) * c), manifold.proju(first, d)

    return at
