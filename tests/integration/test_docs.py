import re

import pytest
import torch

import riemtorch as rt
from tests.support.paths import ROOT

BLOCKS = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    )
}


@pytest.mark.parametrize("code", BLOCKS.values(), ids=BLOCKS)
def test_code_in_the_manual_runs_and_leaves_points_on_their_manifolds(code):
    names = {}
    exec(code, names)
    for value in names.values():
        for param in value.parameters() if isinstance(value, torch.nn.Module) else [value]:
            if manifold := rt.manifold_of(param):
                assert manifold.check_point_on_manifold(param)
