"""The CPU kernels on hosts with odd settings."""

import errno
import os
from pathlib import Path
from unittest.mock import Mock

import numba
import pytest

import riemtorch as rt
from riemtorch.embed.jit import jit
from riemtorch.kernels.cpu import compiler
from tests.support.processes import run_script

STEP = """
import os, signal, torch, riemtorch as rt

def step():
    param = torch.nn.Parameter(torch.zeros(2**20))
    param.grad = torch.ones(2**20)
    rt.optim.RiemannianSGD([param], lr=0.5, fused=True).step()
    assert (param.detach().numpy() == -0.5).all()
"""
FORK_FIRST = """
torch.set_num_threads(2)
torch.ones(2**22).sum()
param = torch.nn.Parameter(torch.zeros(2**20))
param.grad = torch.ones(2**20)
optimizer = rt.optim.RiemannianSGD([param], lr=0.5, fused=True)
if os.fork() == 0:
    signal.alarm(60)
    optimizer.step()
    os._exit(int(param.detach().numpy().max() != -0.5))
assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_child_forked_before_the_first_kernel_does_not_hang():
    run_script(STEP + FORK_FIRST)


def test_with_numbas_jit_disabled_and_no_writable_cache_nothing_is_written_into_the_package(tmp_path):
    (blocked := tmp_path / "a file").touch()
    before = set(Path(rt.__file__).parent.rglob("*.nb[ic]"))
    run_script(STEP + "step()", NUMBA_DISABLE_JIT="1", XDG_CACHE_HOME=str(blocked), NUMBA_CACHE_DIR="")
    assert set(Path(rt.__file__).parent.rglob("*.nb[ic]")) == before


def successor(number):
    return number + 1


def as_kernel():
    kernel = compiler.compile_kernel(successor, "successor", result=numba.int64)
    return kernel.ctypes(2), kernel.cache_hits


def as_function_of_arrays():
    compiled = jit(successor)
    return compiled(2), compiled.stats.cache_hits.total()


def test_processors_that_share_a_cache_have_a_file_each(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    hits = []
    for features in ("+avx2", "+avx2,+avx512f", "+avx2"):
        monkeypatch.setattr(compiler, "CPU_FEATURES", features)
        hits.append(as_kernel()[1])
    assert hits == [0, 0, 1]
    assert len(list(tmp_path.rglob("*.nbc"))) == 2


@pytest.mark.parametrize("run", [as_kernel, as_function_of_arrays])
def test_a_damaged_cache_costs_a_compilation(tmp_path, monkeypatch, run):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert run() == (3, 0)
    (code,), (index,) = tmp_path.rglob("*.nbc"), tmp_path.rglob("*.nbi")
    code.write_bytes(b"damaged")
    assert [run(), run()] == [(3, 0), (3, 1)]
    index.write_bytes(b"")
    assert run() == (3, 0)


@pytest.mark.parametrize("run", [as_kernel, as_function_of_arrays])
def test_a_full_disk_costs_a_compilation(tmp_path, monkeypatch, run):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "replace", write := Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    assert [run(), run()] == [(3, 0), (3, 0)] and write.called


def test_the_cache_is_in_numbas_folder_for_the_user_by_default(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(compiler, "user_cache_dir", lambda name, appauthor: str(tmp_path / name))
    assert as_function_of_arrays() == (3, 0)
    assert len(list(tmp_path.glob("numba/*/*.nbc"))) == 1
    assert not numba.config.CACHE_DIR
