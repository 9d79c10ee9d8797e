"""`ManifoldEmbedding`."""

import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
from torch import nn

import riemtorch as rt
from riemtorch.nn import ManifoldEmbedding
from tests.support.catalogue import (
    SPACES,
    assert_close,
    each,
    every_optimizer,
    every_space,
    every_sparse_optimizer,
)
from tests.support.layer_training import INDICES, gradients, linear_loss, train

dense_and_sparse = each("sparse", {"dense": False, "sparse": True})


def table_on(space, dtype=torch.float64, **options):
    dtype = dtype.to_complex() if space.complex else dtype
    return ManifoldEmbedding(6, space.point, copy.deepcopy(space.manifold), dtype=dtype, **options)


@every_space
@dense_and_sparse
def test_a_table_matches_indexing_and_trains_on_its_manifold(space, sparse):
    table = table_on(space, padding_idx=-2, sparse=sparse)
    manifold, start = table.manifold, table.weight.detach().clone()
    manifold.assert_check_point_on_manifold(start)
    assert len(start.reshape(6, -1).real.unique(dim=0)) == 6
    assert_close(start[4], manifold.origin(space.point, dtype=start.dtype).detach(), 0)

    plain = start.clone().requires_grad_()
    linear_loss(plain[INDICES]).backward()
    plain.grad[4] = 0
    linear_loss(rows := table(INDICES)).backward()
    assert torch.equal(rows, start[INDICES])
    assert_close(table.weight.grad.to_dense(), plain.grad)
    if sparse:
        assert table.weight.grad.coalesce().indices().tolist() == [[0, 1, 2]]
    assert table(torch.tensor(3, dtype=torch.int32)).shape == space.point
    assert table(INDICES[:0]).shape == (0, 3, *space.point)

    train(table, rt.optim.RiemannianAdam(table.parameters(), lr=0.02, weight_decay=0.1, fused=False), 3)
    manifold.assert_check_point_on_manifold(table.weight)
    assert torch.equal(table.weight[4], start[4])
    assert (table.weight - start)[:3].reshape(3, -1).abs().amax(1).min() > 1e-4


@dense_and_sparse
def test_in_flat_space_it_is_torchs_embedding(sparse):
    tables = []
    for make in (nn.Embedding, partial(ManifoldEmbedding, manifold=rt.Euclidean())):
        torch.manual_seed(1)
        tables.append(table := make(6, 4, padding_idx=2, sparse=sparse))
        train(table, torch.optim.SGD(table.parameters(), lr=0.1, momentum=0.5), 3)
    assert_close(tables[1].state_dict(), tables[0].state_dict(), 0)


@every_sparse_optimizer
@pytest.mark.parametrize("name", ["ball-learnable", "spd", "sphere-complex"])
def test_every_optimizer_steps_just_the_rows_of_a_sparse_gradient(make, name):
    table = table_on(SPACES[name], sparse=True, padding_idx=4)
    start = table.weight.detach().clone()
    train(table, make(table.parameters()), 2)
    assert (table.weight != start).reshape(6, -1).any(1).tolist() == [True] * 3 + [False] * 3
    table.manifold.assert_check_point_on_manifold(table.weight)


@every_optimizer
def test_the_padding_row_withstands_decay_momentum_and_preconditioners(make):
    points = rt.PoincareBall(learnable=True).random(6, 3, dtype=torch.float64)
    table = ManifoldEmbedding.from_pretrained(points, freeze=False, padding_idx=4)
    train(table, make(table.parameters(), weight_decay=0.3), 3)
    assert (table.weight != points).any(1).tolist() == [True] * 4 + [False, True]


@pytest.mark.parametrize(
    "change",
    [copy.deepcopy, lambda table: pickle.loads(pickle.dumps(table)), lambda table: table.bfloat16()],
    ids=["deepcopy", "pickle", "bfloat16"],
)
def test_a_padding_row_that_the_user_set_is_held_in_copies_and_under_stock_optimizers(change):
    table = change(ManifoldEmbedding(6, 3, rt.Euclidean(), padding_idx=4))
    with torch.no_grad():
        table.weight[4] = 2
    train(table, torch.optim.AdamW(table.parameters(), lr=0.5, weight_decay=0.5), 2)
    assert table.weight[4].tolist() == [2, 2, 2]


def test_the_padding_row_follows_a_learned_curvature():
    table = ManifoldEmbedding(6, 3, rt.Lorentz(learnable=True), padding_idx=4)
    optimizer = rt.optim.RiemannianSGD(table.parameters(), lr=0.5, weight_decay=0.1)
    (linear_loss(table(INDICES)) / 10 - 3 * table.manifold.k).backward()
    optimizer.step()
    assert table.manifold.k > 1.5
    assert_close(table.weight[4].detach(), table.manifold.origin(3).detach(), 1e-7)


def test_holding_its_padding_keeps_no_table_alive():
    table = ManifoldEmbedding(6, 3, rt.Euclidean(), padding_idx=4)
    train(table, torch.optim.SGD(table.parameters()), 1)
    weight = weakref.ref(table.weight)
    del table
    gc.collect()
    assert weight() is None


def test_rows_start_near_a_hyperbolic_origin_and_all_over_a_sphere():
    for manifold, size in ((rt.PoincareBall(3.0), 8), (rt.Lorentz(0.5), 9)):
        for given, expected in ((None, 0.01), (0.05, 0.05), (0.8, 0.8)):
            distances = manifold.dist0(ManifoldEmbedding(2000, size, manifold, init_std=given).weight)
            assert (distances.square().mean() / 8).sqrt().item() == pytest.approx(expected, rel=0.03)
    product = rt.Scaled(rt.ProductManifold((rt.Sphere(), 3), (rt.PoincareBall(), 2)), 2.0)
    on_sphere, on_ball = product.unpack_tensor(ManifoldEmbedding(2000, 5, product).weight)
    assert on_sphere.mean(0).norm() < 0.06 and on_ball.abs().max() < 0.03
    assert ManifoldEmbedding(3, (2, 2), rt.Unitary()).weight.dtype == torch.complex64


@every_space
def test_a_table_is_initialised_after_the_meta_device(space):
    table = table_on(space, torch.float32, padding_idx=0, device="meta")
    assert table(INDICES.to("meta")).shape == (2, 3, *space.point)
    for tensor in (*table.to_empty(device="cpu").parameters(), *table.buffers()):
        tensor.detach().fill_(torch.nan)
    table.reset_parameters()
    assert rt.manifold_of(table.weight) is table.manifold
    table.manifold.assert_check_point_on_manifold(table.weight)


@each("space", {name: space for name, space in SPACES.items() if not space.complex})
def test_a_table_starts_on_its_manifold_in_bfloat16_and_under_autocast(space):
    with torch.autocast("cpu"):
        single, half = table_on(space, torch.float32), table_on(space, torch.bfloat16)
        rows, rounded = single(INDICES), half(INDICES)
    assert (rows.dtype, rounded.dtype) == (torch.float32, torch.bfloat16)
    single.manifold.assert_check_point_on_manifold(rows)
    half.manifold.assert_check_point_on_manifold(rounded.float(), atol=0.02, rtol=0.02)


def test_from_pretrained_copies_freezes_and_checks():
    points = rt.Stiefel().random(6, 4, 2, dtype=torch.float64)
    state = torch.get_rng_state()
    table = ManifoldEmbedding.from_pretrained(points, padding_idx=1)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(table.weight, points) and table.weight.data_ptr() != points.data_ptr()
    assert table.manifold is points.manifold is table.weight.manifold and not table.weight.requires_grad
    with pytest.raises(ValueError, match=r"must hold points.*off by"):
        ManifoldEmbedding.from_pretrained(2 * points, points.manifold)
    with pytest.raises(ValueError, match="NaN"):
        ManifoldEmbedding.from_pretrained(points * torch.nan, points.manifold)
    with pytest.raises(ValueError, match="lies on"):
        ManifoldEmbedding.from_pretrained(points, rt.Oblique())
    with pytest.raises(TypeError, match="pass the manifold"):
        ManifoldEmbedding.from_pretrained(points.detach())


@dense_and_sparse
@pytest.mark.parametrize("name", ["ball", "spd", "unitary"])
def test_a_table_compiles_to_one_graph(name, sparse):
    torch.compiler.reset()
    table = table_on(SPACES[name], padding_idx=4, sparse=sparse)
    compiled = torch.compile(table, fullgraph=True, backend="aot_eager")
    assert_close(gradients(compiled, table, INDICES), gradients(table, table, INDICES))
    linear_loss(compiled(INDICES)).backward()
    assert table.weight.grad.is_sparse == sparse


@dense_and_sparse
@pytest.mark.parametrize("name", ["ball", "spd"])
@pytest.mark.parametrize("index", [-1, 6])
def test_an_index_out_of_range_is_refused(name, sparse, index):
    with pytest.raises(IndexError, match="out of range"):
        table_on(SPACES[name], sparse=sparse)(torch.tensor([index]))
