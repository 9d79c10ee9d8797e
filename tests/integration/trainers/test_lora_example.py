"""The example that fine-tunes distilgpt2, which it downloads."""

import runpy
import sys

from matplotlib.image import imread

from tests.support.paths import ROOT

SCRIPT = ROOT / "examples" / "stiefel_lora.py"


def test_lora_on_stiefel_trains_as_well_as_without_and_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), "--quick", "--out", str(tmp_path / "plot.png")])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    lines = (line.rsplit(": ", 1) for line in capsys.readouterr().out.splitlines())
    figures = {label: float(number) for label, number in lines}
    before, plain, stiefel = (
        figures[f"validation loss, {run}"] for run in ("before", "unconstrained", "A on Stiefel")
    )
    assert plain < 0.94 * before  # or doing nothing would be within 2% too
    assert stiefel <= 1.02 * plain
    assert figures["A's error from orthonormal"] <= 1e-5
    assert figures["A's relative change"] > 0.1  # B alone could lower the loss
    assert figures["largest difference after resuming"] == 0
    assert imread(tmp_path / "plot.png").std() > 0.05
