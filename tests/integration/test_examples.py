"""Each example in its quick mode, judged by what it prints and by the picture that it leaves."""

import runpy
import sys

import pytest
from matplotlib.image import imread

from tests.support.paths import ROOT
from tests.support.processes import run_script

EXAMPLES = ROOT / "examples"
# The LoRA example downloads a model, so its test is in tests/integration/trainers.
SCRIPTS = [path for path in sorted(EXAMPLES.glob("*.py")) if path.stem != "stiefel_lora"]
BOUNDS = {
    "distributed_training": {"held-out accuracy": (0.9, 1)},
    "entailment_cones": {
        "Euclidean, held-out digit accuracy": (0.9, 1),
        "Lorentz with cones, held-out digit accuracy": (0.9, 1),
        "held-out images in the cone of their name": (0.5, 1),
        "held-out images in the cone of their parity": (0.5, 1),
        "held-out images in the cone of a wrong name": (0, 0.1),
    },
    "hyperbolic_embedding": {"MAP": (0.5, 1), "mean rank": (1, 10)},
    "lorentz_graph_network": {
        "Lorentz, test accuracy": (0.8, 1),
        "Euclidean, test accuracy": (0.8, 1),
        "Lorentz, parameters": (1482, 1482),
        "Euclidean, parameters": (1482, 1482),
    },
    "orthogonal_rnn": {"recall, orthogonal, lr 1e-2": (0.95, 1)},
    "own_manifold": {"gap to SciPy": (0, 1e-6), "error of X'BX = I": (0, 1e-12)},
    "psgd": {"PSGD training error": (0, 0.025), "condition number of PH, dense": (1, 2)},
    "spd_network": {"SPDNet held-out accuracy": (0.88, 1), "Euclidean held-out accuracy": (0.88, 1)},
    "spherical_transformer": {
        "AdamW, rows on spheres, held-out loss": (1.5, 3.1),
        "AdamW, rows on spheres, largest relative change of a norm": (0, 1e-5),
        "Muon, fixed norms, held-out loss": (1.5, 3.1),
        "Muon, fixed norms, largest relative change of a norm": (0, 1e-5),
        "Muon, unconstrained, largest relative change of a norm": (0.01, 10),
    },
    "stiefel_cnn": {"held-out accuracy": (0.93, 1), "filters' error from orthonormal": (0, 1e-5)},
    "stiefel_pca": {"lbfgs eigenvector error": (0, 1e-4), "trust-regions eigenvector error": (0, 1e-4)},
}

# A gloo thread that outlives the script aborts a few runs in a hundred, so each rank looks for one. Linux names them.
RANK = """
import contextlib, glob, pathlib, runpy, sys, time
del sys.argv[0]
variables = runpy.run_path(sys.argv[0], run_name="__main__")  # kept, as a script's are until shutdown
deadline = time.monotonic() + 30  # a thread is still listed for a moment after it is joined
for name in glob.glob("/proc/self/task/*/comm"):
    with contextlib.suppress(OSError):
        while "gloo" in pathlib.Path(name).read_text():
            assert time.monotonic() < deadline, "a gloo thread is still running"
            time.sleep(0.01)
"""


def _figures(output):
    return {label: float(number) for label, number in (line.rsplit(": ", 1) for line in output.splitlines())}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(script):
        monkeypatch.setattr(sys, "argv", [str(script), "--quick", "--out", str(tmp_path / "plot.png")])
        runpy.run_path(str(script), run_name="__main__")
        assert imread(tmp_path / "plot.png").std() > 0.05
        return _figures(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_an_example_reaches_its_result(run, script):
    figures = run(script)
    for label, (low, high) in BOUNDS[script.stem].items():
        assert low <= figures[label] <= high, label


def test_torchrun_trains_as_one_process_does(run, tmp_path, monkeypatch):
    script = EXAMPLES / "distributed_training.py"
    monkeypatch.chdir(tmp_path)
    alone = run(script)  # first, so that the ranks find its kernels compiled
    options = ["--standalone", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    torchrun = "import torch.distributed.run; torch.distributed.run.main()"
    (tmp_path / "rank.py").write_text(RANK, encoding="utf-8")
    output = run_script(torchrun, *options, "rank.py", script, "--quick")
    shared = _figures(output[output.index("processes: ") :])  # torch 2.9's gloo prints before that
    assert shared["processes"] == 2
    assert shared["largest difference between replicas"] == 0
    assert shared["last loss"] == pytest.approx(alone["last loss"], rel=1e-3)
    assert (tmp_path / "distributed_training.png").exists()
