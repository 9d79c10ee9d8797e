"""Pooling and aggregation by centroids."""

import math
from functools import partial

import mpmath
import pytest
import torch
from torch import nn
from torch.nn import functional

import riemtorch as rt
from riemtorch.nn import (
    Centroid,
    GraphCentroid,
    HyperbolicActivation,
    ToManifold,
)
from tests.support.catalogue import assert_close
from tests.support.hyperbolic_layers import BALL, EDGES, LORENTZ, K, lift, points
from tests.support.layer_training import gradients


@pytest.mark.parametrize("k", [-0.7, 0.0, 0.7])
@pytest.mark.parametrize("learnable", [False, True])
def test_pooling_is_the_gyromidpoint_at_any_curvature(k, learnable, in_float64):
    manifold, weights = rt.Stereographic(k, learnable), torch.rand(30, 3)
    x = ToManifold(manifold)(1.5 * torch.randn(30, 3, 2))
    assert_close(Centroid(manifold)(x, weights), manifold.weighted_midpoint(x, weights, reducedim=1), 1e-9)


@pytest.mark.parametrize("manifold", [LORENTZ, BALL], ids=repr)
@pytest.mark.parametrize("radius", [4, 8, 12])
def test_a_far_cluster_keeps_its_centroid_in_float32(manifold, radius):
    centre = ToManifold(manifold, math.inf)(
        radius * K**0.5 * functional.normalize(torch.randn(1, 3).double())
    )
    x = manifold.expmap(centre, manifold.from_frame(centre, torch.randn(6, 3).double() / 3)).float()
    weights = torch.rand(6)
    with mpmath.workdps(50):
        rows = [mpmath.matrix(row[-3:]) for row in x.tolist()]
        if manifold is BALL:
            rows = [2 * row / (1 - mpmath.norm(row) ** 2 / K) for row in rows]
        space = sum((w * row for w, row in zip(weights.tolist(), rows, strict=True)), mpmath.zeros(3, 1))
        time = sum(
            w * mpmath.sqrt(1 + mpmath.norm(row) ** 2 / K)
            for w, row in zip(weights.tolist(), rows, strict=True)
        )
        length = mpmath.sqrt(time**2 - mpmath.norm(space) ** 2 / K)
        exact = torch.tensor([float(entry / (length + time * (manifold is BALL))) for entry in space])
    for mean in (Centroid(manifold)(x, weights), GraphCentroid(manifold)(x, weights[None].to_sparse())[0]):
        assert (mean[-3:] - exact).norm() < (2e-7 if manifold is BALL else 1e-5) * exact.norm()


@pytest.mark.skipif(torch.__version__ < "2.11", reason="a transform loses a sparse tensor's layout")
def test_sparse_weights_work_under_function_transforms():
    layer, x, dense = GraphCentroid(BALL), points(BALL, 2, 4), torch.rand(3, 4).tril()
    sparse = partial(layer, weights=dense.to_sparse())
    assert_close(torch.vmap(sparse)(x), layer(x, dense), 1e-6)
    assert_close(torch.func.jacrev(sparse)(x[0]), torch.func.jacrev(layer)(x[0], dense), 1e-6)


@pytest.mark.parametrize("radius", [0, 10, 20, 40])
def test_the_centroid_of_copies_is_the_point(radius):
    x = lift(math.sinh(radius) * functional.normalize(torch.randn(20, 1, 4), dim=-1))
    assert_close(Centroid(LORENTZ)(x.expand(20, 3, 5)), x[:, 0], 1e-6)


@pytest.mark.parametrize("manifold", [LORENTZ, BALL], ids=repr)
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
def test_sparse_weights_give_what_dense_ones_do(manifold, layout, batch):
    layer, x = GraphCentroid(manifold), points(manifold, *batch, 4).requires_grad_()

    def sparse(x, values):
        matrix = torch.sparse_coo_tensor(EDGES.flip(0), values, (5, 4), check_invariants=True)
        return layer(x, matrix if layout == torch.sparse_coo else matrix.coalesce().to_sparse_csr())

    def dense(x, values):
        return layer(x, torch.zeros(5, 4).index_put((EDGES[1], EDGES[0]), values, accumulate=True))

    for values in (torch.rand(7), torch.rand(7, requires_grad=True)):
        assert_close(gradients(sparse, layer, x, values), gradients(dense, layer, x, values), 1e-5)
    assert_close(layer(x, edge_index=EDGES.int(), num_targets=5), dense(x, torch.ones(7)), 1e-6)


@pytest.mark.parametrize("manifold", [LORENTZ, BALL], ids=repr)
def test_weights_count_by_their_ratios(manifold):
    layer, x, weights = Centroid(manifold), points(manifold, 4), torch.rand(4)
    for factor in (1e-30, 1e30, -1):
        assert_close(layer(x, factor * weights), layer(x, weights), 1e-6)
    assert_close(layer(x, torch.tensor([True, True, False, False])), layer(x[:2]), 1e-6)
    assert_close(layer(x, 0 * weights), manifold.origin(x.shape[-1]).detach(), 1e-6)
    assert_close(layer(x[:0]), layer(x, 0 * weights))
    assert layer(x[:2], torch.tensor([100.0, -99])).isnan().all()


def test_a_vector_outside_the_ball_gives_nan_and_one_on_the_rim_a_point():
    rim = functional.normalize(torch.randn(50, 1, 4), dim=-1) * K**0.5
    for layer in (Centroid(BALL), HyperbolicActivation(BALL, nn.Identity())):
        BALL.assert_check_point_on_manifold(layer(rim))
        assert layer(1.1 * rim).isnan().all()
