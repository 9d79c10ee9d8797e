import copy
import gc
import threading
import warnings
from functools import partial

import numpy as np
import pytest
import scipy.linalg
import torch
from torch import nn

from riemtorch import optim
from riemtorch.linalg import roots
from tests.support import transcriptions
from tests.support.catalogue import (
    SPACES,
    Operations,
    assert_close,
    every_combination,
    sparse_rows,
    state_tensors,
    step_with,
    twin,
)
from tests.support.transcriptions import problem, trajectory

# As the paper has it, and the transcription by default: sums, and fresh roots at every step.
Shampoo = partial(optim.Shampoo, lr=0.01, statistics_beta=1.0, precondition_frequency=1)


def assert_follows(options, shape=(4, 3), viewed=None, diagonal_axes=(), **others):
    options, viewed = {"lr": 0.1, "matrix_eps": 1e-3} | options, viewed or shape
    start, gradients = problem(shape, 10)
    found = trajectory(partial(Shampoo, **options, **others), start, gradients)
    expected = transcriptions.shampoo(
        start.reshape(viewed), gradients.reshape(10, *viewed), diagonal_axes, **options
    )
    np.testing.assert_allclose(found.reshape(10, *viewed), list(expected), atol=1e-9)


@pytest.mark.parametrize("root_method", ["eigh", "newton"])
def test_a_4_by_2_gradient_step_by_step(root_method):
    _, gradients = problem((4, 2), 3)
    param = nn.Parameter(torch.zeros(4, 2, dtype=torch.float64))
    optimizer = Shampoo([param], lr=1.0, momentum=0.0, matrix_eps=1e-6, root_method=root_method)
    state, left, right, squares = optimizer.state[param], 0, 0, 0
    for g in gradients:
        before = param.detach().clone()
        step_with(optimizer, [param], [torch.tensor(g)])
        left, right, squares = left + g @ g.T, right + g.T @ g, squares + g**2
        left_root, right_root = (
            scipy.linalg.fractional_matrix_power(s + 1e-6 * np.eye(len(s)), -0.25) for s in (left, right)
        )
        update = left_root @ g @ right_root
        update *= np.linalg.norm(g / np.sqrt(squares)) / np.linalg.norm(update)
        found = [*(state[name][0] for name in ("statistics0_0", "statistics0_1", "root0_0", "root0_1"))]
        for value, expected in zip(
            [*found, before - param.detach()], [left, right, left_root, right_root, update], strict=True
        ):
            np.testing.assert_allclose(value, expected, rtol=0, atol=1e-6)


def test_the_defaults_average_the_statistics_and_take_roots_every_20_steps():
    start, gradients = problem((4, 4), 42)
    expected = transcriptions.shampoo(
        start, gradients, lr=0.03, statistics_beta=0.95, precondition_frequency=20
    )
    np.testing.assert_allclose(trajectory(optim.Shampoo, start, gradients), list(expected), atol=1e-9)


def test_a_checkpoint_keeps_its_settings_under_other_defaults():
    start, gradients = problem((4, 4), 6)
    param = nn.Parameter(torch.tensor(start))
    optimizer = Shampoo([param])
    for gradient in gradients:
        step_with(optimizer, [param], [torch.tensor(gradient)])
        checkpoint, optimizer = optimizer.state_dict(), optim.Shampoo([param])
        optimizer.load_state_dict(checkpoint)
    np.testing.assert_allclose(param.detach(), list(transcriptions.shampoo(start, gradients))[-1], atol=1e-9)


def test_one_gradient_gives_its_polar_factor():
    start, gradients = problem((5, 3), 1)
    (end,) = trajectory(partial(Shampoo, lr=1.0, momentum=0.0, graft="none"), start, gradients)
    np.testing.assert_allclose(start - end, scipy.linalg.polar(gradients[0])[0], atol=1e-9)


@every_combination(
    graft=["adagrad", "adam", "rmsprop", "sgd", "none"],
    momentum=[0.0, 0.9],
    statistics_beta=[1.0, 0.8],
    timing=(
        {},
        {"statistics_frequency": 2, "precondition_frequency": 3},
        {"start_preconditioning_step": 3},
        {"start_preconditioning_step": 2, "warmup_steps": 0, "precondition_frequency": 3, "async_delay": 2},
        {"warmup_steps": 4, "precondition_frequency": 2, "async_delay": 2},
    ),
)
def test_follows_the_formulas(options):
    assert_follows(options)


@every_combination(
    extras=({"initial_accumulator_value": 0.5, "weight_decay": 0.1}, {"exponent_multiplier": 2.0}),
    block_size=[1024, 2, 3],
    statistics_beta=[1.0, 0.8],
)
@pytest.mark.parametrize(
    ("shape", "viewed", "diagonal_axes", "shaping"),
    [
        ((5,), None, (), {}),
        ((7, 4), None, (), {"root_method": "newton"}),
        ((3, 1, 4, 2, 5), (3, 4, 2, 5), (), {}),
        ((5, 2, 2, 3), (5, 2, 6), (), {"merge_size": 6}),
        ((4, 9, 5), None, (1,), {"max_dense_size": 8}),
    ],
)
def test_orders_blocks_merges_and_diagonal_factors(options, shape, viewed, diagonal_axes, shaping):
    assert_follows(options, shape, viewed, diagonal_axes, **shaping)


def test_axes_within_the_threshold_stay_whole():
    param = nn.Parameter(torch.ones(7, 5))
    state = state_tensors(Shampoo([param], block_size=3, block_threshold=5), param)
    shapes = {name: tuple(value.shape) for name, value in state.items() if name.startswith("root")}
    assert shapes == {"root0_0": (2, 3, 3), "root0_1": (2, 5, 5), "root1_0": (1, 1, 1), "root1_1": (1, 5, 5)}


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((), {}),
        ((5, 1), {"precondition_vectors": False}),
        ((5, 2), {"max_any_size": 4}),
        ((5, 3), {"max_dense_size": 2}),
        ((5, 3), {"start_preconditioning_step": 4}),
    ],
)
@pytest.mark.parametrize(
    ("graft", "momentum", "reference"),
    [
        ("adagrad", 0.0, partial(torch.optim.Adagrad, eps=0)),
        ("rmsprop", 0.0, partial(torch.optim.RMSprop, alpha=0.999)),
        ("adam", 0.9, torch.optim.Adam),
        ("sgd", 0.0, torch.optim.SGD),
    ],
)
def test_the_graft_alone_is_torchs_optimizer(shape, options, graft, momentum, reference):
    start, gradients = problem(shape, 4)
    found = trajectory(partial(Shampoo, lr=0.1, graft=graft, momentum=momentum, **options), start, gradients)
    np.testing.assert_allclose(found, trajectory(partial(reference, lr=0.1), start, gradients), rtol=1e-11)


def test_sparse_rows_have_a_diagonal_factor_and_are_the_whole_step():
    start, gradients = problem((9, 5), 6)
    rows, options = [7, 2, 3], {"lr": 0.1, "block_size": 2, "matrix_eps": 1e-3}
    sparse = [sparse_rows(rows, torch.tensor(g[rows]), g.shape) for g in gradients]
    expected = transcriptions.shampoo(start[rows], gradients[:, rows], (0,), **options)
    np.testing.assert_allclose(
        trajectory(partial(Shampoo, **options), start, sparse)[:, rows], list(expected)
    )


def test_equal_blocks_and_equal_parameters_share_one_decomposition():
    params = [nn.Parameter(torch.randn(12, 8)) for _ in range(5)]
    optimizer = Shampoo(params, block_size=4)
    with Operations() as operations:
        step_with(optimizer, params, [torch.randn(12, 8) for _ in params])
    assert operations.names.count("_linalg_eigh") == 2  # one for each axis


@pytest.mark.parametrize("method", roots.ROOT_METHODS)
@pytest.mark.parametrize("degree", [1, 2, 4, 6])
@pytest.mark.parametrize("scale", [1e-15, 1.0, 1e15])
def test_each_root_method_in_float32(method, degree, scale):
    basis = torch.linalg.qr(torch.randn(3, 20, 20, dtype=torch.float64)).Q
    values = scale * torch.logspace(0, -3, 20, dtype=torch.float64)
    root = roots.ROOT_METHODS[method]((basis * values @ basis.mT).float(), degree, 1e-30, 2**-23)
    expected = basis * values ** (-1 / degree) @ basis.mT
    assert (root - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("method", roots.ROOT_METHODS)
def test_singular_statistics_have_roots(method):
    g = torch.randn(64, 2)
    for statistics in (g @ g.T, torch.zeros(64, 64)):
        root = roots.ROOT_METHODS[method](statistics, 4, 1e-12, 2**-23)
        assert torch.linalg.eigvalsh(root).min() > 0


@pytest.fixture
def eigh_fails(monkeypatch):
    """The dtypes in which `eigh` raises, to be changed by the test."""
    dtypes, real = set(), torch.linalg.eigh

    def eigh(a):
        if a.dtype in dtypes:
            raise torch.linalg.LinAlgError("did not converge")
        return real(a)

    monkeypatch.setattr(torch.linalg, "eigh", eigh)
    return dtypes


def test_a_failed_root_is_tried_again_in_float64(eigh_fails):
    start, gradients = (values.astype("float32") for values in problem((4, 4), 3))
    expected = trajectory(partial(Shampoo, roots_in_float64=True, block_size=2), start, gradients)
    eigh_fails.add(torch.float32)
    np.testing.assert_allclose(
        trajectory(partial(Shampoo, block_size=2), start, gradients), expected, rtol=1e-6
    )


def test_then_the_last_root_is_kept_with_a_warning_and_then_it_raises(eigh_fails):
    params = [nn.Parameter(torch.randn(3, 3)), nn.Parameter(torch.randn(2))]
    others = [twin(param) for param in params]
    optimizer = Shampoo(zip(("weight", "bias"), params, strict=True), max_root_failures=2)
    stale = Shampoo(others, precondition_frequency=100)

    def step():
        gradients = [torch.randn_like(param) for param in params]
        step_with(stale, others, gradients)
        step_with(optimizer, params, gradients)

    step()
    eigh_fails.update((torch.float32, torch.float64))
    for count in (1, 2):
        with pytest.warns(RuntimeWarning, match=f"'(weight|bias)'.*failure {count} in a row"):
            step()
    with pytest.raises(RuntimeError, match=r"'weight'.*failure 3"):
        step()
    assert_close(params, others, 0)  # every step was whole
    eigh_fails.clear()
    step()
    assert optimizer.state[params[0]]["failures"] == 0


ASYNC = {"precondition_frequency": 4, "async_delay": 3}


def workers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("riemtorch-worker")]


def test_steps_go_on_while_roots_are_computed(monkeypatch):
    released, threads = threading.Event(), []

    def slow(*arguments):
        threads.append(threading.current_thread())
        assert released.wait(60)
        return roots.eigen_inverse_root(*arguments)

    start, gradients = problem((4, 3), 6)
    expected = trajectory(partial(Shampoo, **ASYNC), start, gradients)
    monkeypatch.setitem(roots.ROOT_METHODS, "eigh", slow)

    def release_after_three_steps():
        yield from gradients[:3]
        released.set()
        yield from gradients[3:]

    assert (trajectory(partial(Shampoo, **ASYNC), start, release_after_three_steps()) == expected).all()
    assert threads
    assert threading.main_thread() not in threads


@pytest.mark.parametrize("saved_at", range(1, 9))
def test_a_checkpoint_taken_meanwhile_resumes_exactly(saved_at):
    params = [SPACES["stiefel"].parameter(dtype=torch.float32) for _ in range(2)]
    gradients = torch.randn(12, 2, *params[0].shape)
    optimizer = Shampoo(params, **ASYNC)
    for step in gradients[:saved_at]:
        step_with(optimizer, params, step)
    checkpoint, others = copy.deepcopy(optimizer.state_dict()), [twin(param) for param in params]
    resumed = Shampoo([twin(param) for param in params], **ASYNC)
    step_with(resumed, resumed.param_groups[0]["params"], gradients[-1])  # it has work of its own in flight
    resumed.param_groups[0]["params"] = others
    resumed.load_state_dict(checkpoint)
    for step in gradients[saved_at:]:
        step_with(optimizer, params, step)
        step_with(resumed, others, step)
    assert_close(others, params, 0)


def test_an_error_in_the_worker_reaches_the_caller(monkeypatch):
    def broken(*_):
        raise MemoryError("no room")

    monkeypatch.setitem(roots.ROOT_METHODS, "eigh", broken)
    param = nn.Parameter(torch.randn(3, 2))
    optimizer = Shampoo([param], precondition_frequency=2, async_delay=1)
    step_with(optimizer, [param], [torch.randn(3, 2)])
    with pytest.raises(MemoryError, match="background thread, for parameter 0"):
        optimizer.step()
    assert optimizer.state[param]["step"] == 2
    monkeypatch.undo()
    optimizer.step()
    optimizer.step()
    assert optimizer.state[param]["root0_0"].any()


@pytest.mark.parametrize("ending", ["close", "with", "collect"])
def test_no_thread_outlives_the_optimizer(ending):
    gc.collect()
    param = nn.Parameter(torch.randn(200, 200))
    optimizer = Shampoo([param], **ASYNC)
    assert not workers()
    step_with(optimizer, [param], [torch.randn_like(param)])
    assert len(workers()) == 1
    if ending == "close":
        optimizer.close()
    elif ending == "with":
        with optimizer:
            optimizer.step()
    else:
        del optimizer
        gc.collect()
    assert not workers()


def test_a_warning_that_is_an_error_leaves_no_step_half_taken():
    params = [nn.Parameter(torch.ones(2, 2)), nn.Parameter(torch.ones(3))]
    optimizer = Shampoo(params)
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
        step_with(optimizer, params, [torch.full((2, 2), 1e30), torch.ones(3)])
    assert [optimizer.state[param]["step"] for param in params] == [1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"async_delay": 2}, "async_delay must not exceed precondition_frequency"),
        ({"root_method": "newton", "exponent_multiplier": 1.5}, "whole roots"),
        ({"graft_beta": 0.9}, "no use for graft_beta"),
        ({"graft": "sgd", "initial_accumulator_value": 1.0}, "no use for initial_accumulator_value"),
        ({"graft": "lamb"}, "graft must be"),
    ],
)
def test_contradictions_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Shampoo([nn.Parameter(torch.ones(2, 2))], **options)


def test_old_roots_step_no_further_than_fresh_ones_could():
    start, gradients = problem((30, 2), 5)
    options = {"lr": 1.0, "momentum": 0.0, "graft": "none", "precondition_frequency": 10}
    points = [start, *trajectory(partial(Shampoo, **options), start, gradients)]
    np.testing.assert_allclose(np.linalg.norm(np.diff(points, axis=0), axis=(1, 2)), 2**0.5, rtol=1e-6)


def test_statistics_that_were_never_submitted_install_nothing():
    start, gradients = problem((5, 3), 4)
    sparse = [
        sparse_rows([], torch.empty(0, 3).double(), (5, 3)),
        *(torch.tensor(g).to_sparse(1) for g in gradients),
    ]
    found = trajectory(partial(Shampoo, precondition_frequency=5, async_delay=2), start, sparse)
    assert (found == trajectory(partial(Shampoo, start_preconditioning_step=9), start, sparse)).all()


def test_an_asynchronous_refresh_reads_the_device_once_a_factor_however_many_parameters(monkeypatch):
    params = [nn.Parameter(torch.randn(4, 3)) for _ in range(6)]
    optimizer, reads = Shampoo(params, async_delay=1, precondition_frequency=2), []
    for name in ("cpu", "tolist", "item"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, name=name, read=read: reads.append(name) or read(x))
    for _ in range(4):
        step_with(optimizer, params, [torch.randn(4, 3) for _ in params])
    assert sorted(reads) == ["cpu"] * 4 + ["tolist"] * 2
