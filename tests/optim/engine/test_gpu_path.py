"""What a GPU needs of a step, as far as that can be shown without one."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import riemtorch as rt
from riemtorch.linalg.precision import full_precision
from riemtorch.optim.engine.step.clock import DeviceClock
from tests.support.catalogue import (
    BUILT_IN,
    DENSE_ONLY,
    OPTIMIZERS,
    SPACES,
    Operations,
    Space,
    assert_close,
    each,
    every_sparse_optimizer,
    state_tensors,
    step_with,
    twin,
)

CAPTURABLE = {
    name: OPTIMIZERS[name] for name in ("sgd", "sgd-nesterov", "adam", "adam-amsgrad", "lamb", "muon")
}
NEVER_WAIT = (
    CAPTURABLE | {name: OPTIMIZERS[name] for name in ("psgd", "psgd-diag", "psgd-triangular")} | DENSE_ONLY
)
# The log-Euclidean metric is defined by an eigendecomposition, so it is no default.
DEFAULT_RETRACTIONS = {
    name: space for name, space in BUILT_IN.items() if "exp" not in name and "log-euclidean" not in name
} | {"stiefel-cayley": Space(rt.Stiefel(retraction="cayley"), (5, 2))}
DECOMPOSITIONS = {"linalg_qr", "geqrf", "_linalg_svd", "_linalg_eigh", "linalg_eig"}
WAITS = {"_local_scalar_dense", "nonzero", "_linalg_check_errors", "equal", "linalg_matrix_exp"}
WAITS |= {
    "linalg_inv_ex",
    "_linalg_solve_ex",
    "linalg_lu_factor_ex",
    "linalg_lu",
    "_linalg_slogdet",
    "_linalg_det",
}  # LU


def model_parameters(dtype=torch.float64):
    plain = [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in [(4, 3), (4, 3), (5,), ()]]
    return plain + [SPACES[name].parameter(2, dtype=dtype) for name in ("stiefel", "stiefel", "lorentz")]


def noise(params):
    return [torch.randn_like(param) for param in params]


@every_sparse_optimizer  # a preconditioner that spans parameters moves each by itself
@pytest.mark.usefixtures("device")
def test_operations_grow_with_the_buckets_and_not_the_parameters(make):
    def operations(copies, shapes):
        params = [rt.ManifoldParameter(rt.Stiefel().random(n, 3)) for n in shapes for _ in range(copies)]
        optimizer = make([{"params": params, "fused": False}])
        step_with(optimizer, params, noise(params))
        with Operations() as counter:
            optimizer.step()
        return len(counter.names)

    assert operations(2, [6]) == operations(40, [6]) < operations(2, [6, 7]) == operations(40, [6, 7])


@each("make", NEVER_WAIT)
def test_a_dense_step_on_a_simulated_device_never_waits_and_stays_there(make):
    """Meta tensors have no values to read."""
    spaces = [SPACES[name] for name in ("euclidean-vectors", "sphere", "ball", "lorentz", "stiefel")]
    params = [rt.ManifoldParameter(torch.empty(3, *s.point, device="meta"), s.manifold) for s in spaces]
    params += [nn.Parameter(torch.empty(shape, device="meta")) for shape in [(40, 50), (7,), ()]]
    optimizer = make(params, weight_decay=0.1)
    if not isinstance(optimizer, rt.optim.LAMB):  # here the way to the origin takes an eigendecomposition
        params.append(
            rt.ManifoldParameter(torch.empty(3, 4, 4, device="meta"), rt.SymmetricPositiveDefinite())
        )
        optimizer.add_param_group({"params": params[-1:], "weight_decay": 0.0})
    step_with(optimizer, params, noise(params))
    with Operations() as operations:
        optimizer.step()
    assert not (WAITS | DECOMPOSITIONS) & set(operations.names)
    assert operations.devices == {"meta"}
    assert all(value.is_meta for param in params for value in state_tensors(optimizer, param).values())


@each("space", DEFAULT_RETRACTIONS)
def test_no_default_retraction_decomposes_or_waits(space):
    x = space.random(2)
    u = space.tangent(x)
    with Operations() as operations, torch.no_grad():
        space.manifold.retr(x, u)
        space.manifold.retr_transp(x, u, u)
    assert not (WAITS | DECOMPOSITIONS) & set(operations.names)


def run_beside_eager(make, compiled, steps, dtype=torch.float64):
    """Yield after each step, with lr changed at each."""
    params = model_parameters(dtype)
    others = [twin(param) for param in params]
    eager = make(params)
    optimizer, step = compiled(others)
    for t in range(steps):
        gradients = noise(params)
        for each_optimizer in (eager, optimizer):
            each_optimizer.param_groups[0]["lr"] = 0.01 / (1 + t)
        step_with(eager, params, gradients)
        for param, gradient in zip(others, gradients, strict=True):
            param.grad = gradient
        step()
        assert_close(others, params, 1e-9)
        yield


@each(
    "make",
    {name: make for name, make in OPTIMIZERS.items() if "-" not in name or name == "sgd-nesterov"},
    slow=["sgd", "psgd", "shampoo"],
)
@pytest.mark.usefixtures("device")
def test_a_compiled_step_equals_the_eager_one_and_is_compiled_once(make):
    options = {"Shampoo": {"precondition_frequency": 4}, "Muon": {"ns_bfloat16": False}}
    make, graphs = partial(make, weight_decay=0.1, **options.get(make.func.__name__, {})), []
    built = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def compiled(params):
        built.append(make(params))
        return built[0], torch.compile(built[0].step, backend=backend)

    torch.compiler.reset()
    counts = [len(graphs) for _ in run_beside_eager(make, compiled, 12)]
    # One graph for each bucket: three shapes of plain parameters, which some rules pack, and two manifolds.
    assert counts[1] == counts[-1] == (3 if built[0].rule.entrywise else 5)


@pytest.mark.usefixtures("device")
def test_the_compile_option_runs_generated_code(monkeypatch):
    # Otherwise torch first builds a probe for each of the CPU's instruction sets.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", True)

    def compiled(params):
        optimizer = rt.optim.RiemannianAdam([{"params": params}], compile=True)
        return optimizer, optimizer.step

    torch.compiler.reset()
    steps = run_beside_eager(rt.optim.RiemannianAdam, compiled, 5)
    next(steps)
    # Without acc_events torch 2.11 warns, and a GPU's own events would repeat the regions.
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True)
    with torch.compiler.set_stance("fail_on_recompile"), profile:
        assert len(list(steps)) == 4
    assert sum("Compiled Region" in event.name for event in profile.events()) == 4 * 3


def test_an_option_that_keeps_changing_is_not_compiled_again_and_again():
    param, graphs = nn.Parameter(torch.ones(3)), []
    optimizer = rt.optim.RiemannianAdam([param])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 20)
    torch.compiler.reset()
    step = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    param.grad = torch.ones(3)
    with pytest.warns(UserWarning, match="cycle_momentum=False"):
        for _ in range(8):
            step()
            schedule.step()
    assert len(graphs) == 1


def test_gradients_that_come_and_go_compile_a_bounded_number_of_graphs():
    params, graphs = [nn.Parameter(torch.ones(size)) for size in range(1, 9)], []
    optimizer = rt.optim.RiemannianSGD(params, lr=1.0)
    torch.compiler.reset()
    step = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    present = torch.rand(12, 8) < 0.7
    with pytest.warns(UserWarning, match="keep changing"):
        for row in present:
            for param, has_gradient in zip(params, row, strict=True):
                param.grad = torch.ones_like(param) if has_gradient else None
            step()
    assert len(graphs) == 5
    assert [param[0].item() for param in params] == (1 - present.sum(0)).tolist()


def test_capturable_groups_that_share_a_rate_can_be_given_their_own():
    params, shared = [nn.Parameter(torch.ones(())) for _ in range(2)], torch.tensor(0.125)
    optimizer = rt.optim.RiemannianSGD([{"params": [param]} for param in params], lr=shared, capturable=True)
    optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = 0.5, 0.0
    step_with(optimizer, params, torch.ones(2))
    assert [value.item() for value in (*params, shared)] == [0.5, 1.0, 0.125]


@each("make", CAPTURABLE)
def test_a_capturable_step_can_be_replayed(make, device):
    """A replay runs the recorded operations and no Python. On the CPU a trace stands in for a CUDA graph."""
    params = model_parameters()
    others = [nn.Parameter(param.detach().clone()) for param in params]  # the tracer takes no subclass
    for other, param in zip(others, params, strict=True):
        other.manifold = rt.manifold_of(param)
    eager, captured = make(params, weight_decay=0.1), make(others, weight_decay=0.1, capturable=True)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8) for optimizer in (eager, captured)]
    for skipped in (0, 2, None):  # so that the counts differ within a bucket
        gradients = [None if i == skipped else gradient for i, gradient in enumerate(noise(params))]
        step_with(eager, params, gradients)
        step_with(captured, others, gradients)
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured.step()
        replay = graph.replay
    else:
        replay = torch.no_grad()(make_fx(lambda: captured.step())())
        eager.step()  # tracing took one
    for _ in range(4):
        step_with(eager, params, gradients := noise(params))
        torch._foreach_copy_([param.grad for param in others], gradients)
        replay()
        for schedule in schedules:
            schedule.step()
    assert_close(others, params, 1e-9)
    assert [captured.state[p]["step"].item() for p in others] == [eager.state[p]["step"] for p in params]


def test_capturable_checkpoints_and_a_rate_that_is_set_by_hand():
    params = model_parameters()
    optimizer = rt.optim.RiemannianAdam(params, capturable=True)
    group = optimizer.param_groups[0]
    held, group["lr"] = group["lr"], 0 * group["lr"] + 0.5
    step_with(optimizer, params, noise(params))
    assert group["lr"] is held
    assert held == 0.5
    others = [twin(param) for param in params]
    resumed = rt.optim.RiemannianAdam(others)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    resumed.param_groups[0]["capturable"] = False
    step_with(optimizer, params, gradients := noise(params))
    step_with(resumed, others, gradients)
    assert_close(others, params)
    assert resumed.state[others[0]]["step"] == 2


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (rt.optim.PSGD, {"capturable": True}, "PSGD decides by the step count"),
        (rt.optim.RiemannianAdam, {"capturable": True, "stabilize": 5}, "stabilize decides"),
        (rt.optim.RiemannianAdam, {"compile": True, "fused": True}, "fused=None"),
    ],
)
def test_what_cannot_be_captured_or_compiled_is_refused(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind([{"params": model_parameters(), **options}])


@pytest.fixture
def coarse_products():
    torch.set_float32_matmul_precision("medium")
    yield
    assert torch.get_float32_matmul_precision() == "medium"
    torch.set_float32_matmul_precision("highest")


class ProductPrecisions(Operations):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, *others, **named):
        if operation.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm"):
            self.seen.add(torch.get_float32_matmul_precision())
        return super().__torch_dispatch__(operation, *others, **named)


@pytest.mark.usefixtures("coarse_products", "device")
@pytest.mark.parametrize("retraction", ["qr", "polar", "cayley", "exp"])
def test_retractions_stay_accurate_when_tf32_is_allowed(retraction):
    manifold = rt.Stiefel(retraction=retraction)
    param = rt.ManifoldParameter(manifold.random(2, 128, 64))
    u, optimizer = (
        manifold.proju(param.detach(), torch.randn_like(param)) / 100,
        rt.optim.RiemannianAdam([param], fused=False),
    )
    step_with(optimizer, [param], [u])
    with ProductPrecisions() as products:  # not every machine can round, so the setting is checked too
        moved = manifold.retr(param.detach(), u)
        optimizer.step()
    assert products.seen == {"highest"}
    for x in (moved, param):
        assert_close(x.double().mT @ x.double(), torch.eye(64, dtype=torch.float64).expand(2, -1, -1), 3e-6)


def test_precision_that_was_set_for_one_backend_is_restored():
    before = torch.backends.mkldnn.matmul.fp32_precision
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        with full_precision(torch.device("cpu")):
            assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = before


def test_precision_that_was_inherited_is_inherited_again():
    torch.backends.mkldnn.matmul.fp32_precision, torch.backends.fp32_precision = "none", "tf32"
    try:
        with full_precision(torch.device("cpu")):
            assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
    finally:
        torch.backends.fp32_precision = "none"
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


@pytest.mark.parametrize(
    ("manifold", "shape", "most"),
    [(rt.EuclideanStiefel(), (8, 6, 3), 45), (rt.Lorentz(), (8, 5), 100), (rt.PoincareBall(), (8, 5), 80)],
    ids=str,
)
@pytest.mark.usefixtures("device")
def test_a_stacked_adam_step_is_lean(manifold, shape, most):
    param = rt.ManifoldParameter(manifold.random(shape))
    optimizer = rt.optim.RiemannianAdam([param], fused=False)
    param.grad = torch.randn_like(param)
    optimizer.step()
    for _ in range(2):  # the first allocates the count of skips
        with Operations() as operations:
            optimizer.step()
    assert (
        len([name for name in operations.names if not name.startswith(("_unsafe_view", "_record_function"))])
        <= most
    )


def test_capturable_counts_are_not_expanded_to_every_entry(monkeypatch):
    params, sizes = [nn.Parameter(torch.ones(size)) for size in (50, 60, 60)], []
    correction = DeviceClock.correction
    monkeypatch.setattr(DeviceClock, "correction", lambda *args: sizes.append(correction(*args)) or sizes[-1])
    step_with(rt.optim.RiemannianAdam(params, capturable=True), params, noise(params))
    assert [size.numel() for size in sizes] == [1, 1, 2, 2]


@each("make", NEVER_WAIT)
def test_a_capture_without_capturable_is_refused_before_anything_moves(make, monkeypatch):
    param = nn.Parameter(torch.ones(3, 2))
    optimizer = make([param])
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(
        RuntimeError, match="capturable=True" if optimizer.rule.capturable else "outside the graph"
    ):
        step_with(optimizer, [param], [torch.ones(3, 2)])
    assert (param == 1).all()
    assert optimizer.state[param]["step"] == 0
