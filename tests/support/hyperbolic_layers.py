"""The hyperbolic layers under test, each with its textbook formula."""

import math
from functools import partial

import torch
from torch.nn import functional

import riemtorch as rt
from riemtorch.nn import FromManifold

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


EDGES = torch.tensor([[0, 1, 2, 2, 0, 0, 3], [1, 0, 0, 2, 2, 2, 1]])  # one is repeated, and node 3 gets none


def lift(s):
    return torch.cat([(K + (s * s).sum(-1, keepdim=True)).sqrt(), s], -1)


def minkowski(x, y):
    return (x[..., 1:] * y[..., 1:]).sum(-1) - x[..., 0] * y[..., 0]


def plain_exponential(layer, u):
    t = u.norm(dim=-1, keepdim=True) / K**0.5
    if isinstance(layer.manifold, rt.Lorentz):
        return torch.cat([K**0.5 * t.cosh(), t.sinh() * u / t], -1)
    return (t / 2).tanh() * u / t


def plain_logarithm(layer, x):
    if isinstance(layer.manifold, rt.Lorentz):
        return K**0.5 * (x[..., :1] / K**0.5).acosh() * functional.normalize(x[..., 1:], dim=-1)
    return 2 * K**0.5 * (x.norm(dim=-1, keepdim=True) / K**0.5).atanh() * functional.normalize(x, dim=-1)


def plain_activation(layer, x):
    if isinstance(layer.manifold, rt.Lorentz):
        return lift(layer.activation(x[..., 1:]))
    return plain_exponential(layer, 2 * layer.activation(plain_logarithm(layer, x) / 2))


def plain_centroid(manifold, weights, x):
    """Law et al. on the hyperboloid, and Ungar's gyromidpoint on the ball."""
    if isinstance(manifold, rt.Lorentz):
        s = weights @ x
        return K**0.5 * s / minkowski(s, s).abs().sqrt()[..., None]
    factor = 2 / (1 - (x * x).sum(-1, keepdim=True) / K)
    klein = weights @ (factor * x) / (weights @ (factor - 1))
    length = klein.norm(dim=-1, keepdim=True) / K**0.5
    return (length.atanh() / 2).tanh() * klein / length


def plain_pooling(layer, x, weights):
    return plain_centroid(layer.manifold, weights[:, None], x)[:, 0]


def plain_aggregation(layer, x, weights):
    if weights.ndim == 2:
        return plain_centroid(layer.manifold, weights, x)
    matrix = torch.zeros(4, 4).index_put((EDGES[1], EDGES[0]), weights, accumulate=True)
    origin = layer.manifold.origin(1, x.shape[-1])
    return torch.cat([plain_centroid(layer.manifold, matrix[:3], x), origin])


def plain_residual(layer, x, y):
    weights = torch.stack([torch.ones(()), layer.weight.abs()])
    return plain_centroid(layer.manifold, weights[None], torch.stack([x, y], -2))[:, 0]


def plain_convolution(layer, x):
    """Pad with the origin, join each patch's points, and apply a linear layer."""
    size, groups = math.prod(layer.kernel_size), layer.groups
    patches = functional.unfold(x, layer.kernel_size, layer.dilation, layer.padding, layer.stride)
    patches = patches.mT.unflatten(-1, (x.shape[1], size))
    if groups == 1:
        time = (patches[..., 0, :].clamp_min(K**0.5).square().sum(-1, keepdim=True) - (size - 1) * K).sqrt()
        joined = [torch.cat([time, patches[..., 1:, :].flatten(-2)], -1)]
    else:
        joined = [lift(part.flatten(-2)) for part in patches[..., 1:, :].chunk(groups, -2)]
    matrices = torch.cat([layer.time_weight[:, None], layer.weight.flatten(1)], 1).chunk(groups)
    y = lift(torch.cat([z @ w.T for z, w in zip(joined, matrices, strict=True)], -1) + layer.bias)
    return y.mT.unflatten(-1, (-1, layer(x).shape[-1]))


def plain_attention(layer, query, key, value=None, added=0):
    def heads(linear, x):
        return map(lift, (x @ linear.weight.T + linear.bias).chunk(layer.num_heads, -1))

    inputs = (
        heads(layer.q_proj, query),
        heads(layer.k_proj, key),
        heads(layer.v_proj, key if value is None else value),
    )
    q, k, v = (torch.stack(list(parts), 1) for parts in inputs)
    distances = -2 * K - 2 * minkowski(q[..., None, :], k[..., None, :, :])
    weights = (added - distances / layer.head_dim**0.5).softmax(-1)
    joined = lift(torch.cat(plain_centroid(layer.manifold, weights, v)[..., 1:].unbind(1), -1))
    return lift(joined @ layer.out_proj.weight.T + layer.out_proj.bias), weights


@torch.no_grad()
def scattered(layer):
    for param in set(layer.parameters()) - set(layer.manifold.parameters()):
        param.copy_(torch.linspace(1, 9 * param.numel(), param.numel()).sin().view_as(param) / 2)
    return layer


def assert_valid(layer, y):
    assert y.isfinite().all()
    if not isinstance(layer, FromManifold):
        layer.manifold.assert_check_point_on_manifold(y.movedim(1 if y.ndim == 4 else -1, -1))
