from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import riemtorch as rt
from riemtorch.manifolds.views import fit_to_weight
from riemtorch.optim import Muon
from tests.support import transcriptions
from tests.support.catalogue import (
    OPTIMIZERS,
    Operations,
    WeightedSphere,
    assert_close,
    each,
    every_combination,
    sparse_rows,
    step_with,
    twin,
)
from tests.support.paths import FIXTURES
from tests.support.spectral_reference import steepest_slope
from tests.support.transcriptions import problem, trajectory

combinations = every_combination(
    nesterov=[True, False],
    adjust_lr_fn=[None, "original", "match_rms_adamw"],
    others=(
        {"weight_decay": 0.1, "momentum": 0.95, "ns_steps": 5},
        {"weight_decay": 0.0, "momentum": 0.5, "ns_steps": 2},
    ),
)


@combinations
def test_equals_torch_on_plain_matrices(options):
    shapes = [(8, 3), (8, 3), (5, 12), (6, 6), (1, 4), (70, 40), (70, 40), (40, 90)]
    ours = [nn.Parameter(torch.randn(shape)) for shape in shapes]
    theirs = [nn.Parameter(param.detach().clone()) for param in ours]
    optimizers = Muon(ours, lr=0.02, **options), torch.optim.Muon(theirs, lr=0.02, **options)
    for _ in range(5):
        gradients = [torch.randn(shape) for shape in shapes]
        step_with(optimizers[0], ours, gradients)
        step_with(optimizers[1], theirs, gradients)
    assert_close(ours, theirs, 1e-6)


def test_defaults_are_torchs():
    params = [nn.Parameter(torch.ones(2, 2))]
    assert torch.optim.Muon(params).defaults.items() <= Muon(params).defaults.items()


@combinations
@pytest.mark.parametrize("shape", [(7, 3), (4, 2, 3, 3)])
def test_follows_the_formulas(options, shape):
    start, gradients = problem(shape, 4)
    found = trajectory(partial(Muon, lr=0.1, ns_bfloat16=False, **options), start, gradients)
    np.testing.assert_allclose(found, list(transcriptions.muon(start, gradients, 0.1, **options)), atol=1e-12)


@pytest.mark.parametrize(("shape", "options"), [((5,), {}), ((), {}), ((3, 4), {"use_muon": False})])
def test_the_rest_is_adamw(shape, options):
    start, gradients = problem(shape, 4)
    found = trajectory(
        partial(Muon, lr=0.1, adam_lr_ratio=0.5, adam_betas=(0.8, 0.9), **options), start, gradients
    )
    adamw = partial(torch.optim.AdamW, lr=0.05, betas=(0.8, 0.9), weight_decay=0.2)
    np.testing.assert_allclose(found, trajectory(adamw, start, gradients), rtol=1e-12)


def test_sparse_rows_take_adam():
    start, gradients = problem((5, 3), 4)
    sparse = [sparse_rows([0, 3], torch.tensor(g[[0, 3]]), g.shape) for g in gradients]
    expected = trajectory(partial(torch.optim.AdamW, weight_decay=0.1), start[[0, 3]], gradients[:, [0, 3]])
    np.testing.assert_allclose(trajectory(Muon, start, sparse)[:, [0, 3]], expected, rtol=1e-12)
    with pytest.raises(ValueError, match="sparsity"):
        trajectory(Muon, start, [gradients[0], sparse[1]])


def test_each_matrix_point_of_a_batch_is_orthogonalised_alone():
    batch = rt.ManifoldParameter(rt.Stiefel().random(3, 6, 2, dtype=torch.float64))
    singles = [twin(rt.ManifoldParameter(point, batch.manifold)) for point in batch]
    gradient = torch.randn_like(batch)
    step_with(Muon([batch], lr=0.1, ns_bfloat16=False), [batch], [gradient])
    step_with(Muon(singles, lr=0.1, ns_bfloat16=False), singles, gradient)
    assert_close(batch, torch.stack(singles))


def constrained(manifold, shape, dtype=torch.float64, **layout):
    fitted = fit_to_weight(manifold, torch.Size(shape), **layout)
    return rt.ManifoldParameter(fitted.projx(torch.randn(shape, dtype=dtype)), fitted)


def change(param, gradient, **options):
    """The real change of a weight in a short step, divided by -lr."""
    start, lr = param.detach().clone(), 1e-6
    step_with(Muon([param], lr=lr, weight_decay=0.0, **{"ns_bfloat16": False} | options), [param], [gradient])
    return (start - param.detach()) / lr


@pytest.mark.parametrize("adjust_lr_fn", [None, "match_rms_adamw"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("shape", [(4, 200), (200, 4), (4, 10, 3, 3), (90, 1, 2, 2)])
def test_a_stiefel_weight_steps_as_the_plain_one_along_a_tangent(shape, dtype, adjust_lr_fn):
    param = constrained(rt.Stiefel(), shape, dtype)
    x, noise = param.detach().flatten(1), torch.randn(shape, dtype=dtype).flatten(1)
    inside = noise @ x.mH @ x if x.shape[0] < x.shape[1] else x @ x.mH @ noise
    gradient = (noise - inside).reshape(shape)
    plain = change(nn.Parameter(param.detach().clone()), gradient, adjust_lr_fn=adjust_lr_fn)
    found = change(twin(param), gradient, adjust_lr_fn=adjust_lr_fn)
    steepest = change(param, gradient, adjust_lr_fn=adjust_lr_fn, use_muon="steepest")
    if dtype.is_complex:  # the iteration on pairs of reals leaves the tangent space a little
        assert 0.95 < found.norm() / plain.norm() < 1.0001
    else:
        assert_close(found, plain, 1e-4)
    assert 0.85 < steepest.norm() / plain.norm() < 1.45  # Muon's singular values lie from 0.68 to 1.14


@pytest.mark.parametrize("use_muon", [True, "steepest"])
@pytest.mark.parametrize("shape", [(12, 4), (4, 12)])
def test_lorentz_rows_step_as_far_as_the_balls(shape, use_muon):
    """The time coordinate is not free, so it is no input."""
    ball = rt.ManifoldParameter(rt.PoincareBall().origin(*shape, dtype=torch.float64))
    lorentz = rt.ManifoldParameter(rt.Lorentz().origin(shape[0], shape[1] + 1, dtype=torch.float64))
    gradient = torch.randn_like(lorentz)
    expected = 2 * change(ball, gradient[:, 1:], use_muon=use_muon)
    assert_close(change(lorentz, gradient, use_muon=use_muon)[:, 1:], expected, 1e-5)


@pytest.mark.thinned
@pytest.mark.parametrize("use_muon", [True, "steepest"])
@pytest.mark.parametrize("axis", [0, 1])
@each(
    "manifold,shape,blocks",
    {
        "wide-heads": (rt.Stiefel(), (6, 10), 3),
        "tall-heads": (rt.Stiefel(), (16, 3), 2),
        "filters": (rt.Stiefel(), (4, 3, 2), 2),
        "wide": (rt.Stiefel(), (3, 10), 1),
        "tall": (rt.Stiefel(), (10, 3), 1),
        "fixed-norm": (rt.FixedNorm(2), (16, 3), 2),
        "rows": (rt.Sphere(), (10, 3), 1),
    },
)
def test_each_block_steps_as_a_weight_of_its_own(manifold, shape, blocks, axis, use_muon):
    singles = [constrained(manifold, (shape[0] // blocks, *shape[1:])) for _ in range(blocks)]
    whole, gradient = torch.cat(singles).detach().movedim(0, axis), torch.randn(shape, dtype=torch.float64)
    param = rt.ManifoldParameter(
        whole.contiguous(), fit_to_weight(manifold, whole.shape, axis=axis, blocks=blocks)
    )
    found = change(param, gradient.movedim(0, axis), use_muon=use_muon).movedim(axis, 0)
    expected = [
        change(*pair, use_muon=use_muon) for pair in zip(singles, gradient.chunk(blocks), strict=True)
    ]
    assert_close(found, torch.cat(expected), 1e-6)


def test_a_vector_in_blocks_takes_adam():
    param = constrained(rt.Sphere(), (12,), blocks=3)
    gradient = torch.randn_like(param)
    assert_close(change(twin(param), gradient), change(param, gradient, use_muon=False))


@pytest.mark.parametrize("name", ["muon", "shampoo", "soap", "psgd", "lamb"])
@pytest.mark.parametrize(("manifold", "blocks"), [(rt.Sphere(), 1), (rt.Stiefel(), 3)])
def test_a_block_or_column_that_has_no_gradient_stays_put(name, manifold, blocks):
    param = constrained(manifold, (5, 6), axis=1, blocks=blocks)
    start, optimizer = param.detach().clone(), OPTIMIZERS[name]([param])
    for _ in range(3):
        step_with(optimizer, [param], [torch.randn_like(param) * (torch.arange(6) >= 2)])
    assert_close(param[:, :2], start[:, :2])
    assert (param - start)[:, 2:].norm(dim=0).min() > 1e-4


@pytest.mark.parametrize("kind", [rt.optim.Shampoo, rt.optim.SOAP])
def test_a_table_of_unit_columns_is_preconditioned_as_one_of_rows(kind):
    columns = constrained(rt.Sphere(), (4, 300), axis=1)
    rows = rt.ManifoldParameter(columns.detach().mT.clone(), rt.Sphere())
    optimizer = kind([columns, rows], lr=0.05)
    for gradient in torch.randn(3, 300, 4, dtype=torch.float64):
        step_with(optimizer, [columns, rows], [gradient.mT, gradient])
    assert_close(columns.mT, rows, 1e-9)


class OwnStiefel(rt.Manifold):
    """Only the required methods."""

    ndim = 2

    def projx(self, x):
        u, _, vh = torch.linalg.svd(x, full_matrices=False)
        return u @ vh

    def proju(self, x, u):
        return u - x @ (x.mT @ u + u.mT @ x) / 2

    egrad2rgrad = proju

    def inner(self, x, u, v=None, *, keepdim=False):
        return (u * (u if v is None else v)).sum((-2, -1), keepdim=keepdim)

    def retr(self, x, u):
        return self.projx(x + u)


def gram(x):
    return x.conj().T @ x if x.shape[0] >= x.shape[1] else x @ x.conj().T


def squares(axis):
    return lambda x: (abs(x) ** 2).sum(axis)


# The equations that stay constant. Grassmann's tangents are Stiefel's that do not turn the basis.
CONSTRAINTS = {
    "canonical": (rt.Stiefel(), lambda x: gram),
    "euclidean": (rt.Stiefel(canonical=False), lambda x: gram),
    "radius": (rt.Stiefel(radius=3.0), lambda x: gram),
    "grassmann": (
        rt.Grassmann(),
        lambda x: lambda y: x.conj().T @ y if x.shape[0] >= x.shape[1] else y @ x.conj().T,
    ),
    "sphere": (rt.Sphere(), lambda x: squares(1)),
    "oblique": (rt.Oblique(), lambda x: squares(0)),
    "fixed-norm": (rt.FixedNorm(2), lambda x: squares(None)),
    "own-oblique-proju": (WeightedSphere(), lambda x: squares(1)),
    "own-stiefel": (OwnStiefel(), lambda x: gram),
}
SPECTRA = {
    "flat": lambda n: torch.ones(n),
    "steep": lambda n: torch.logspace(0, -4, n),
    "spike": lambda n: torch.tensor([1.0] + [0.03] * (n - 1)),
}


def share_of_steepest(manifold, equations, shape, spectrum, dtype=torch.float64, **options):
    param = constrained(manifold, shape, dtype)
    u, _, vh = torch.linalg.svd(torch.randn_like(param), full_matrices=False)
    gradient, x = u * spectrum(min(shape)) @ vh, param.detach().numpy().copy()
    step = change(param, gradient, **options)
    slope = (gradient.conj() * step).real.sum() / torch.linalg.matrix_norm(step, 2)
    return slope.item() / steepest_slope(gradient.numpy(), equations(x), x)


@pytest.mark.thinned
@each("spectrum", SPECTRA)
@pytest.mark.parametrize("shape", [(24, 10), (8, 20), (12, 12), (13, 11)])
@each("manifold,equations", CONSTRAINTS)
def test_the_steepest_direction_is_within_2_percent_of_dual_ascent(manifold, equations, shape, spectrum):
    if isinstance(manifold, rt.Grassmann) and shape[0] == shape[1]:
        shape = (2 * shape[0], shape[1])  # a square one is a single point
    if isinstance(manifold, OwnStiefel):
        shape = max(shape), min(shape)
    assert 0.98 <= share_of_steepest(manifold, equations, shape, spectrum, use_muon="steepest") <= 1.0001


@pytest.mark.parametrize("shape", [(14, 8), (6, 15)])
@pytest.mark.parametrize("options", [{"dtype": torch.complex128}, {"ns_bfloat16": True}], ids=str)
@pytest.mark.parametrize("name", ["canonical", "sphere"])
def test_so_it_is_for_complex_weights_and_in_bfloat16(name, options, shape):
    share = share_of_steepest(*CONSTRAINTS[name], shape, SPECTRA["steep"], use_muon="steepest", **options)
    assert 0.98 <= share <= 1.0001


def test_the_usual_direction_falls_short_of_that():
    assert share_of_steepest(*CONSTRAINTS["canonical"], (24, 10), SPECTRA["flat"]) < 0.9


def test_the_steepest_direction_leaves_plain_parameters_alone():
    param = nn.Parameter(torch.randn(7, 4))
    other, gradient = nn.Parameter(param.detach().clone()), torch.randn(7, 4)
    step_with(Muon([param], use_muon="steepest"), [param], [gradient])
    step_with(Muon([other]), [other], [gradient])
    assert torch.equal(param, other)


@pytest.mark.parametrize("manifold", [rt.Stiefel(), WeightedSphere()])
def test_the_steepest_direction_of_no_gradient_is_zero(manifold):
    param = constrained(manifold, (6, 3))
    assert change(param, torch.zeros_like(param), use_muon="steepest").abs().max() < 1e-8


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage is deprecated")
def test_a_released_checkpoint_keeps_its_direction_through_a_distributed_checkpoint(tmp_path):
    stored = torch.load(FIXTURES / "preconditioners_v1.pt", weights_only=True)
    case = next(case for case in stored.values() if case["optimizer"] == "Muon")
    manifolds = [rt.Euclidean(), rt.Lorentz(), rt.Stiefel()]
    params = [rt.ManifoldParameter(x.clone(), m) for x, m in zip(case["points"], manifolds, strict=True)]
    optimizer = Muon(params, use_muon="steepest")
    later_keys = {"nonfinite": None, "manifolds": ("Euclidean", "Lorentz", "CanonicalStiefel")}  # as in 0.1.0
    dcp.save({"param_groups": [case["checkpoint"]["param_groups"][0] | later_keys]}, checkpoint_id=tmp_path)
    dcp.load(checkpoint := {"param_groups": optimizer.state_dict()["param_groups"]}, checkpoint_id=tmp_path)
    optimizer.load_state_dict(checkpoint | {"state": case["checkpoint"]["state"]})
    step_with(optimizer, params, case["gradients"])
    assert_close(params, case["next_points"], 1e-9)


def test_the_steepest_direction_reads_nothing_from_the_device():
    """Meta tensors have no values to read."""
    manifolds = [rt.Stiefel(), rt.Sphere(), rt.Lorentz()]
    params = [rt.ManifoldParameter(torch.empty(6, 3, device="meta"), manifold) for manifold in manifolds]
    optimizer = Muon(params, use_muon="steepest", capturable=True)
    with Operations() as operations:
        step_with(optimizer, params, [torch.empty_like(param) for param in params])
    assert "baddbmm" in operations.names
    assert not {"_linalg_svd", "_linalg_eigh", "nonzero"} & set(operations.names)


@pytest.mark.slow
def test_a_compiled_steepest_step_equals_the_eager_one():
    eager, graphs = constrained(rt.Stiefel(), (3, 7)), []
    compiled = twin(eager)
    optimizers = [Muon([p], lr=0.05, use_muon="steepest", ns_bfloat16=False) for p in (eager, compiled)]
    torch.compiler.reset()
    step = torch.compile(optimizers[1].step, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for gradient in torch.randn(4, 3, 7, dtype=torch.float64):
        step_with(optimizers[0], [eager], [gradient])
        compiled.grad = gradient
        step()
    assert len(graphs) == 1
    assert_close(compiled, eager, 1e-9)


def test_an_unknown_direction_is_refused():
    with pytest.raises(ValueError, match="use_muon must be True, False or 'steepest'"):
        Muon([nn.Parameter(torch.ones(2, 2))], use_muon="tangent")
