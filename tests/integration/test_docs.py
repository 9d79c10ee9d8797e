"""The manual's code runs, and each tutorial reaches the result that it shows."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread

import riemtorch as rt
from riemtorch.cli import main
from tests.support.paths import ROOT

BLOCKS = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    )
}
TUTORIALS = sorted((ROOT / "docs" / "tutorials").glob("*.md"))
# A fenced block's language and text, after the name of the file to save it in, if it has one.
BLOCK = re.compile(r"(?:Save this as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)


@pytest.mark.parametrize("code", BLOCKS.values(), ids=BLOCKS)
def test_code_in_the_manual_runs_and_leaves_points_on_their_manifolds(code):
    names = {}
    exec(code, names)
    for value in names.values():
        for param in value.parameters() if isinstance(value, torch.nn.Module) else [value]:
            if manifold := rt.manifold_of(param):
                assert manifold.check_point_on_manifold(param)


def numbers(pattern, output):
    return [float(number) for number in re.findall(pattern, output)]


def check_hierarchy(output):
    assert "read 16 nodes and 15 edges" in output
    assert numbers(r"MAP (\S+)", output) == [1, 1]
    assert set(re.findall(r"(?m)^ +[\d.]+  (\w+)$", output)[:3]) == {"animal", "mammal", "carnivore"}
    animal, mammal, carnivore, dog = numbers(r"(\S+) from the origin", output)
    assert max(animal, mammal) < carnivore < dog


def check_network(output):
    assert "still orthonormal: True" in output and "constraint restored: True" in output
    assert min(numbers(r"accuracy (\S+)%", output)) > 97
    free, constrained = numbers(r"bound (\S+),", output)
    assert free > 5 and constrained == 1
    free, constrained = numbers(r"certified (\S+)%", output)
    assert free < 50 and constrained > 85


def check_psgd(output):
    adam, psgd = numbers(r"best loss of \w+: (\S+)", output)
    assert psgd < adam / 5
    adam_runs, psgd_runs = numbers(r"Adam (\d\S+)", output), numbers(r"PSGD (\d\S+)", output)
    assert psgd_runs[0] > adam_runs[0] and psgd_runs[1] > adam_runs[1]
    assert adam < min(adam_runs[0], adam_runs[-1]), "the rates must bracket Adam's best"


CHECKS = {"hierarchy": check_hierarchy, "network": check_network, "psgd": check_psgd}


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_a_reader_of_a_tutorial_gets_its_result(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text, names, shown = page.read_text(encoding="utf-8"), {}, ""
    for file, language, block in BLOCK.findall(text):
        if file:
            Path(file).write_text(block, encoding="utf-8")
        elif language == "python":
            exec(block, names)
        elif language == "text":
            shown += block
        elif not block.startswith("pip install"):
            program, *arguments = shlex.split(block)
            assert program == "riemtorch" and not main(arguments)
    printed = capsys.readouterr().out

    # Digits depend on the processor, so the page's output and ours must meet the same claims.
    assert len(printed.splitlines()) == len(shown.splitlines())
    for output in (shown, printed):
        CHECKS[page.stem](output)
    (picture,) = re.findall(r"!\[.*\]\((.*)\)", text)
    assert imread(picture).std() == pytest.approx(imread(page.parent / picture).std(), rel=0.5)  # as much ink
