"""The CPU kernels on hosts with odd settings."""

import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest

import riemtorch as rt
from riemtorch.kernels.cpu import compiler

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


def run(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", STEP + code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_child_forked_before_the_first_kernel_does_not_hang():
    run(FORK_FIRST)


def test_with_numbas_jit_disabled_and_no_writable_cache_nothing_is_written_into_the_package(tmp_path):
    (blocked := tmp_path / "a file").touch()
    before = set(Path(rt.__file__).parent.rglob("*.nb[ic]"))
    run("step()", NUMBA_DISABLE_JIT="1", XDG_CACHE_HOME=str(blocked), NUMBA_CACHE_DIR="")
    assert set(Path(rt.__file__).parent.rglob("*.nb[ic]")) == before


def test_processors_that_share_a_cache_have_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    for features in ("+avx2", "+avx2,+avx512f", "+avx2"):
        monkeypatch.setattr(compiler, "CPU_FEATURES", features)
        with compiler.users_cache() as writable:
            assert writable
            assert Path(numba.config.CACHE_DIR).parent == tmp_path
    assert len(list(tmp_path.iterdir())) == 2
