import copy
import math

import pytest
import torch
from torch import nn
from torch.optim import swa_utils
from torch.optim.swa_utils import AveragedModel

import riemtorch as rt
from riemtorch.optim import clip_grad_norm_, get_ema_multi_avg_fn, get_swa_multi_avg_fn
from tests.support.catalogue import SPACES, Operations, assert_close, each, every_space, sparse_rows, twin


def with_gradient(param, gradient=None):
    param.grad = torch.randn_like(param) if gradient is None else gradient
    return param


def lengths(param):
    """As the root of the cost's slope along the Riemannian gradient, which does not use `inner`."""
    manifold, x, egrad = rt.manifold_of(param), param.detach(), param.grad.to_dense()
    slopes = (egrad.conj() * manifold._velocity(x, manifold.egrad2rgrad(x, egrad))).real
    return slopes.reshape(len(x), -1).sum(1).sqrt().detach()


@pytest.mark.parametrize("order", [1, 2, 3.5, math.inf])
@pytest.mark.parametrize("limit", [0.5, 1e3])
@pytest.mark.parametrize("foreach", [None, False])
def test_clipping_plain_parameters_equals_torch(order, limit, foreach, device):
    forms = [((3, 2), torch.float64), ((), torch.float64), ((4,), torch.complex128)]
    ours = [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape, dtype in forms]
    theirs = copy.deepcopy(ours)
    for param, other in zip(ours, theirs, strict=True):
        other.grad = with_gradient(param).grad.clone()
    total = clip_grad_norm_(iter([*ours, nn.Parameter(torch.ones(2))]), limit, order, foreach=foreach)
    assert_close(total, nn.utils.clip_grad_norm_(theirs, limit, order))
    assert_close([param.grad for param in ours], [param.grad for param in theirs])


@every_space
def test_the_total_is_riemannian(space):
    param, plain = with_gradient(space.parameter(5)), with_gradient(nn.Parameter(torch.randn(3).double()))
    expected, before = torch.cat([lengths(param), plain.grad]).norm(), param.grad.clone()
    assert_close(clip_grad_norm_([param, plain], 0.01), expected, 1e-9)
    assert_close(param.grad, before * 0.01 / (expected + 1e-6), 1e-9)


@every_space
@pytest.mark.parametrize("per_point", [False, True])
def test_duplicate_rows_are_added_before_clipping(space, per_point):
    param = space.parameter(6)
    with_gradient(param, sparse_rows([4, 1, 4, 0, 1], torch.randn_like(param[:5]), param.shape))
    dense, before = with_gradient(twin(param), param.grad.to_dense()), lengths(param)
    limit = before[[0, 1, 4]].median().item()
    for clipped in (param, dense):
        assert_close(clip_grad_norm_(clipped, limit, per_point=per_point), before.norm(), 1e-9)
    assert param.grad.is_sparse
    assert_close(param.grad.to_dense(), dense.grad)
    expected = before.clamp_max(limit) if per_point else before * limit / (before.norm() + 1e-6)
    assert_close(lengths(param), expected, 1e-9)


@pytest.mark.parametrize("name", ["euclidean", "sphere", "lorentz", "spd", "unitary"])
@pytest.mark.parametrize("fault", [math.nan, math.inf])
@pytest.mark.parametrize("per_point", [False, True])
def test_a_faulty_point_spoils_no_other(name, fault, per_point, device):
    param = with_gradient(SPACES[name].parameter(4))
    others = with_gradient(
        rt.ManifoldParameter(param.detach()[1:].clone(), param.manifold), param.grad[1:].clone()
    )
    param.grad[(0,) * param.ndim] = fault
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(param, 0.1, error_if_nonfinite=True, per_point=per_point)
    assert torch.equal(param.grad[1:], others.grad)
    assert not clip_grad_norm_(param, 0.1, per_point=per_point).isfinite()
    clip_grad_norm_(others, 0.1, per_point=per_point)
    assert_close(param.grad[1:], others.grad)
    assert not param.grad[0].isfinite().all()


@pytest.mark.parametrize("name", ["euclidean", "sphere", "stiefel"])
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float32, 1e30), (torch.bfloat16, 1e30), (torch.float16, 1e4)]
)
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("per_point", [False, True])
def test_huge_gradients_are_clipped_in_every_precision(name, dtype, size, sparse, per_point, device):
    param = SPACES[name].parameter(50, dtype=dtype)
    gradient = size * torch.randn_like(param)
    with_gradient(param, gradient.to_sparse(1) if sparse else gradient)
    wide = with_gradient(rt.ManifoldParameter(param.detach().double(), param.manifold), gradient.double())
    with torch.autocast(device):
        total = clip_grad_norm_(param, 0.1, per_point=per_point)
    assert total.dtype == torch.float32
    assert_close(total.double() / clip_grad_norm_(wide, 0.1, per_point=per_point), wide.new_ones(()), 1e-5)
    assert (param.grad.to_dense() - wide.grad).norm() < 4 * torch.finfo(dtype).eps * wide.grad.norm()


@pytest.mark.parametrize("per_point", [False, True])
def test_clipping_reads_nothing_back_from_the_device(per_point):
    params = [with_gradient(SPACES[name].parameter(2)) for name in ("euclidean", "lorentz", "stiefel")]
    with Operations() as operations:
        clip_grad_norm_(params, 1.0, per_point=per_point)
    assert not {"_local_scalar_dense", "nonzero", "is_nonzero"} & set(operations.names)
    params = [with_gradient(rt.ManifoldParameter(p.detach().to("meta"), p.manifold)) for p in params]
    assert clip_grad_norm_(params, 1.0, per_point=per_point).is_meta


def test_clipping_nothing_and_bad_input():
    empty, still = (with_gradient(SPACES["sphere"].parameter(size)) for size in (0, 2))
    still.grad.zero_()
    assert clip_grad_norm_([], 1.0) == clip_grad_norm_([empty, still], 0.0, math.inf, per_point=True) == 0
    assert not still.grad.any()
    with pytest.warns(UserWarning, match="empty generator"):
        clip_grad_norm_(nn.ReLU().parameters(), 1.0)
    for arguments, message in [((-1,), "max_norm"), ((math.nan,), "max_norm"), ((1, 0), "norm_type")]:
        with pytest.raises(ValueError, match=message):
            clip_grad_norm_(still, *arguments)
    with pytest.raises(ValueError, match="cuts through"):
        clip_grad_norm_(with_gradient(still, torch.ones_like(still).to_sparse()), 1.0)


def compare_sharded_with_whole():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    rank, mesh = torch.distributed.get_rank(), init_device_mesh("cpu", (2,))
    # Uneven shards, an empty one, points that are cut, and replicas.
    cases = [("lorentz", 5, 0), ("sphere", 1, 0), ("stiefel", 3, 1), ("euclidean", 7, 0), ("ball", 3, None)]

    def spread(tensor, axis):
        return distribute_tensor(
            tensor.detach().clone(), mesh, [Replicate() if axis is None else Shard(axis)]
        )

    def models():
        whole = nn.ParameterList(with_gradient(SPACES[name].parameter(size)) for name, size, _ in cases)
        parts = nn.ParameterList()
        for param, (*_, axis) in zip(whole, cases, strict=True):
            parts.append(with_gradient(nn.Parameter(spread(param, axis)), spread(param.grad, axis)))
            parts[-1].manifold = param.manifold
        parts[-1].grad = DTensor.from_local(whole[-1].grad * (0.25 + 0.5 * rank), mesh, [Partial()])
        return whole, parts

    for options in ({}, {"norm_type": math.inf}, {"norm_type": 1, "per_point": True}):
        whole, parts = models()
        assert_close(clip_grad_norm_(parts, 0.3, **options), clip_grad_norm_(whole, 0.3, **options))
        assert_close([part.grad.full_tensor() for part in parts], [param.grad for param in whole])
    whole, parts = models()
    whole[0].grad[4, 0] = math.nan
    parts[0].grad = spread(whole[0].grad, 0)
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(parts, 0.3, error_if_nonfinite=True)
    averages = [AveragedModel(model, multi_avg_fn=get_swa_multi_avg_fn(model)) for model in (whole, parts)]
    for _ in range(3):
        for average, model in zip(averages, models(), strict=True):
            average.update_parameters(model)
    assert_close([part.full_tensor() for part in averages[1].parameters()], list(averages[0].parameters()))


def test_two_processes_clip_and_average_as_one(processes):
    processes.run(compare_sharded_with_whole)


def holder(manifold, points):
    model = nn.Module()
    model.points, model.manifold = rt.ManifoldParameter(points.clone(), manifold), manifold
    return model


def average_of(manifold, sequence, decay=None):
    model = holder(manifold, sequence[0])
    function = get_swa_multi_avg_fn(model) if decay is None else get_ema_multi_avg_fn(model, decay)
    averaged = AveragedModel(model, multi_avg_fn=function, use_buffers=True)
    for points in sequence:
        model.points.detach().copy_(points)
        averaged.update_parameters(model)
    result = averaged.module.points
    result.manifold.assert_check_point_on_manifold(result)
    return result.detach()


@pytest.mark.parametrize("kind", ["swa", "ema"])
@pytest.mark.parametrize("use_buffers", [False, True])
def test_averaging_plain_parameters_equals_torch(kind, use_buffers, in_float64):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    function = get_ema_multi_avg_fn(model, 0.7) if kind == "ema" else get_swa_multi_avg_fn(model)
    ours = AveragedModel(model, multi_avg_fn=function, use_buffers=use_buffers)
    reference = swa_utils.get_ema_avg_fn(0.7) if kind == "ema" else swa_utils.get_swa_avg_fn()
    theirs = AveragedModel(model, avg_fn=reference, use_buffers=use_buffers)
    for _ in range(4):
        nn.init.normal_(model[0].weight)
        model(torch.randn(5, 3))
        ours.update_parameters(model)
        theirs.update_parameters(model)
    counter = {"module.1.num_batches_tracked": torch.tensor(4)}
    assert_close(ours.state_dict(), theirs.state_dict() | counter)


@every_space
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_averages_of_far_points_stay_on_the_manifold(space, dtype):
    if space.complex and dtype == torch.bfloat16:
        dtype = torch.float32
    sequence = [space.random(6) for _ in range(4)]
    sequence = [space.manifold.cast(x, dtype.to_complex() if space.complex else dtype) for x in sequence]
    assert not torch.equal(average_of(space.manifold, sequence), sequence[0])
    last = space.invariant(average_of(space.manifold, sequence, decay=0.0))
    assert_close(
        last, space.invariant(sequence[-1]), 200 * torch.finfo(dtype).eps if dtype.itemsize > 2 else 0.05
    )


@every_space
def test_the_average_of_a_cluster_is_its_centre(space):
    manifold, centre = space.manifold, space.random(3)
    tangents = [space.tangent(centre, 1e-3) for _ in range(3)]
    cluster = [manifold.retr(centre, u).detach() for u in (*tangents, -sum(tangents))]
    assert_close(space.invariant(average_of(manifold, cluster)), space.invariant(centre), 2e-5)


@each(
    "space",
    {name: SPACES[name] for name in ("sphere", "lorentz-k", "scaled", "ball", "spd", "grassmann", "product")},
)
def test_an_average_moves_along_the_geodesic(space):
    x, y, dist = space.random(4), space.random(4), space.manifold.dist
    average = average_of(space.manifold, [x, y], decay=0.75)
    assert_close([dist(x, average), dist(average, y)], [0.25 * dist(x, y), 0.75 * dist(x, y)], 1e-9)


@pytest.mark.parametrize("radius", [8.0, 15.0])
@pytest.mark.parametrize("decay", [0.1, 0.5, 0.99])
def test_a_float32_average_of_far_hyperbolic_points_is_accurate(radius, decay):
    manifold = rt.Lorentz()
    directions = nn.functional.pad(rt.Sphere().random(2, 20, 4, dtype=torch.float64), (1, 0))
    x, y = manifold.expmap0(radius * directions)
    angle = (x[:, :1] * y[:, :1] - (x[:, 1:] * y[:, 1:]).sum(1, keepdim=True)).acosh()
    expected = ((decay * angle).sinh() * x + ((1 - decay) * angle).sinh() * y) / angle.sinh()
    error = average_of(manifold, [x.float(), y.float()], decay) - expected
    assert (error.norm(dim=1) < 1e-4 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("name", ["grassmann", "psd-fixed-rank", "fixed-rank"])
def test_an_average_on_a_quotient_ignores_the_representative(name):
    space = SPACES[name]
    x, y = space.random(3), space.random(3)
    other = y @ torch.linalg.qr(torch.randn(3, y.shape[-1], y.shape[-1], dtype=y.dtype)).Q
    if name == "fixed-rank":
        other = space.manifold.pack_point(-3 * other[:, :5], other[:, 5:] / -3)
    first, second = (space.invariant(average_of(space.manifold, [x, end], 0.6)) for end in (y, other))
    assert_close(first, second, 1e-9)


@pytest.mark.parametrize("name", ["sphere", "stiefel", "stiefel-wide-filters", "unitary", "complex-circle"])
def test_opposite_points_have_an_average(name):
    x = SPACES[name].random(3)
    assert average_of(SPACES[name].manifold, [x, -x]).isfinite().all()


@pytest.mark.parametrize("kind", [rt.Lorentz, rt.PoincareBall])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["one call", "two calls"])
@pytest.mark.parametrize("place", [None, "cpu"])
def test_points_lie_on_the_manifold_of_the_averaged_curvature(kind, dtype, place, device):
    manifold = kind(1.0, learnable=True)
    model = holder(manifold, manifold.random(5, 3, dtype=dtype).detach())
    (curvature,) = manifold.parameters()
    averaged, seen = AveragedModel(model, place, multi_avg_fn=get_swa_multi_avg_fn(model)), []
    for change in (0.0, 2.0, -3.0, 0.5):
        curvature.detach().add_(change)
        model.points.detach().copy_(manifold.projx(5 * torch.randn_like(model.points)))
        seen.append(curvature.item())
        averaged.update_parameters(model)
        averaged.module.manifold.assert_check_point_on_manifold(averaged.module.points)
        assert next(averaged.module.manifold.parameters()).item() == pytest.approx(sum(seen) / len(seen))
        assert curvature.item() == seen[-1]


@pytest.mark.parametrize("place", [None, "cpu"])
def test_tensors_of_one_shape_are_told_apart(place, device):
    model = nn.ParameterList([SPACES[name].parameter(3) for name in ("sphere", "lorentz")])
    model.append(nn.Parameter(torch.randn(3, 5).double()))
    model.register_buffer("anchors", rt.Simplex().random(3, 5, dtype=torch.float64))
    averaged = AveragedModel(model, place, multi_avg_fn=get_ema_multi_avg_fn(model, 0.5), use_buffers=True)
    averaged.update_parameters(model)
    # A copy has other memory, as tensors do that come from another device.
    later, manifolds = copy.deepcopy(model), [rt.Sphere(), rt.Lorentz(), rt.Euclidean(), rt.Simplex()]
    expected = []
    for manifold, tensor in zip(manifolds, [*later, later.anchors], strict=True):
        x, y = tensor.detach(), manifold.random(3, 5, dtype=torch.float64).detach()
        expected.append(manifold.expmap(x, manifold.logmap(x, y) / 2).to(place))
        x.copy_(y)
    with torch.autocast(device):
        averaged.update_parameters(later)
    assert_close([*averaged.module, averaged.module.anchors], expected)


@pytest.mark.parametrize("name", ["euclidean", "sphere", "ball", "stiefel"])
def test_a_half_precision_average_makes_moves_below_its_resolution(name):
    space = SPACES[name]
    x = space.random(8)
    sequence = [x] + [space.manifold.retr(x, space.tangent(x))] * 200
    wide = average_of(space.manifold, sequence, 0.998)
    narrow = average_of(space.manifold, [points.bfloat16() for points in sequence], 0.998)
    assert (narrow - wide).norm() < 0.1 * (x - wide).norm()


def test_averaging_refuses_bad_input():
    model = rt.constrain(nn.Linear(3, 2), "weight", rt.Sphere())
    with pytest.raises(TypeError, match="the model"):
        get_ema_multi_avg_fn(0.9)
    with pytest.raises(ValueError, match="decay"):
        get_ema_multi_avg_fn(model, 1.5)
    with pytest.raises(ValueError, match="submodule"):
        get_swa_multi_avg_fn(nn.ParameterList([SPACES["ball-learnable"].parameter(2)]))
    for options, error, message in [
        ({"avg_fn": get_swa_multi_avg_fn(model)}, TypeError, "multi_avg_fn="),
        ({"multi_avg_fn": get_swa_multi_avg_fn(nn.Linear(2, 2))}, ValueError, "very model"),
    ]:
        averaged = AveragedModel(model, **options)
        averaged.update_parameters(model)
        with pytest.raises(error, match=message):
            averaged.update_parameters(model)
