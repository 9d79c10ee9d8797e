import copy
import io
import pickle

import pytest
import torch
from torch import nn

import riemtorch as rt
from tests.support.catalogue import assert_close


def test_a_parameter_takes_the_manifold_of_its_data():
    ball = rt.PoincareBall()
    param = rt.ManifoldParameter(ball.random(3, 2))
    assert rt.manifold_of(param) is ball
    assert isinstance(param, nn.Parameter)
    assert isinstance(param, rt.ManifoldTensor)
    assert param.requires_grad
    assert type(param + 1) is torch.Tensor
    assert "PoincareBall" in repr(param)


def test_plain_data_is_euclidean_and_a_plain_tensor_has_no_manifold():
    assert isinstance(rt.ManifoldParameter(torch.ones(2)).manifold, rt.Euclidean)
    assert rt.manifold_of(nn.Parameter(torch.ones(2))) is None


def test_proj_works_in_place():
    param = rt.ManifoldParameter(torch.tensor([3.0, 4.0]), manifold=rt.Sphere())
    assert param.proj_() is param
    assert_close(param, torch.tensor([0.6, 0.8]), 1e-7)


@pytest.mark.parametrize(
    ("data", "manifold", "error", "message"),
    [
        (torch.ones(2, 3), rt.Stiefel(), ValueError, r"shape \(2, 3\).*transpose"),
        (torch.ones(3, dtype=torch.long), rt.Sphere(), TypeError, "int64.*floating"),
        (torch.ones(3, dtype=torch.cfloat), rt.Lorentz(), TypeError, "complex64"),
        (torch.ones(3), rt.Sphere, TypeError, "instance"),
        (rt.Sphere().random(3), rt.Lorentz(), ValueError, "lies on Sphere"),
    ],
)
def test_bad_parameters(data, manifold, error, message):
    with pytest.raises(error, match=message):
        rt.ManifoldParameter(data, manifold=manifold)


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "clone",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save, lambda m: m.double()],
)
def test_the_manifold_survives_copies_and_casts(clone):
    model = nn.Sequential(nn.Linear(5, 2), nn.Linear(5, 2))
    model[1].weight = model[0].weight
    rt.constrain(model, "0.weight", rt.Stiefel())
    other = clone(model)
    assert other[0].weight is other[1].weight
    assert rt.manifold_of(other[1].weight)._stacking_key == rt.manifold_of(model[0].weight)._stacking_key
    assert torch.equal(other[0].weight, model[0].weight)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Linear(3, 8),
        lambda: nn.Linear(8, 3),
        lambda: nn.Conv1d(2, 9, 2),
        lambda: nn.Conv2d(3, 4, 3),
        lambda: nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last),
        lambda: nn.Embedding(7, 3),
    ],
)
@pytest.mark.parametrize("manifold", [rt.Stiefel(), rt.Sphere()], ids=str)
def test_constrained_weights_stay_constrained(layer, manifold):
    layer = layer()
    weight, strides = layer.weight, layer.weight.stride()
    assert rt.constrain(layer, "weight", manifold) is layer
    assert layer.weight is weight
    optimizer = rt.optim.RiemannianAdam(layer.parameters(), lr=0.1)
    for _ in range(4):
        matrix = weight.detach().flatten(1)
        if manifold.ndim == 1:
            assert_close(matrix.norm(dim=1), torch.ones(len(matrix)), 1e-6)
        else:
            assert_close(torch.linalg.svdvals(matrix), torch.ones(min(matrix.shape)), 1e-6)
        assert weight.stride() == strides
        weight.grad = torch.randn_like(weight)
        optimizer.step()


@pytest.mark.parametrize(
    ("layer", "name", "manifold", "message"),
    [
        (nn.Linear(2, 2), "wieght", rt.Sphere(), "nearest names are 'weight'"),
        (nn.Linear(2, 2), "bias", rt.Stiefel(), r"Linear.bias.*2 axes"),
        (nn.Embedding(4, 2, sparse=True), "weight", rt.Stiefel(), "sparse=False"),
        (nn.Embedding(4, 2, max_norm=1), "weight", rt.Lorentz(), "max_norm"),
    ],
)
def test_a_refused_constraint_changes_nothing(layer, name, manifold, message):
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match=message):
        rt.constrain(layer, name, manifold)
    assert_close(layer.state_dict(), before, 0)
    assert all(rt.manifold_of(param) is None for param in layer.parameters())


def test_a_cast_keeps_the_manifold_and_a_pickle_keeps_attributes():
    points = rt.Sphere().random(5, 3)
    for cast in (points.double(), points.to("meta"), points.to(torch.bfloat16)):
        assert rt.manifold_of(rt.ManifoldParameter(cast)) is points.manifold
    assert rt.manifold_of(points.to(torch.long)) is None
    param = rt.ManifoldParameter(points)
    param.note = "mine"
    assert pickle.loads(pickle.dumps(param)).note == "mine"
