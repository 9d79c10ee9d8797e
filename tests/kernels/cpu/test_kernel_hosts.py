"""The CPU kernels on hosts with odd settings."""

import os
from pathlib import Path

import numba
import pytest

import riemtorch as rt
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


def test_processors_that_share_a_cache_have_a_file_each_and_a_damaged_one_is_passed_over(
    tmp_path, monkeypatch
):
    def successor(number):
        return number + 1

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    hits = []
    for features in ("+avx2", "+avx2,+avx512f", "+avx2"):
        monkeypatch.setattr(compiler, "CPU_FEATURES", features)
        hits.append(compiler.compile_kernel(successor, "successor", result=numba.int64).cache_hits)
    assert hits == [0, 0, 1]
    files = list(tmp_path.rglob("*.nbc"))
    assert len(files) == 2
    for file in files:
        file.write_bytes(b"damaged")
    assert compiler.compile_kernel(successor, "successor", result=numba.int64).ctypes(2) == 3


def test_the_cache_is_in_numbas_folder_for_the_user_by_default(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(compiler, "user_cache_dir", lambda name, appauthor: str(tmp_path / name))
    assert compiler.cached(numba.njit, lambda number: number + 1, "successor")(2) == 3
    assert len(list(tmp_path.glob("numba/*/*.nbc"))) == 1
    assert not numba.config.CACHE_DIR
