import ast
import itertools
from collections import Counter

import pytest

from tests.support.paths import ROOT
from tests.support.selection import cover, may_use_cuda


@pytest.mark.parametrize("times", [1, 2])
def test_thinning_keeps_every_value_of_every_argument(times):
    axes = [range(12), "abcde", (None, 0.5)]
    chosen = cover({case: case for case in itertools.product(*axes)}, times)
    counts = Counter(itertools.chain(*chosen))
    assert all(counts[value] >= times for value in itertools.chain(*axes))
    assert len(chosen) == 12 * times


def test_every_test_on_a_device_is_in_a_file_that_the_gpu_check_reads(request):
    files = {item.path for item in request.session.items if "device" in item.fixturenames}
    assert all(map(may_use_cuda, files | {ROOT / "tests" / "integration" / "test_mixed_precision.py"}))


def test_the_gpu_check_imports_no_optional_package():
    optional = {"mpmath", "matplotlib", "PIL", "safetensors", "sklearn", "xdist", "geoopt"}
    for path in (ROOT / "tests").rglob("*.py"):
        if may_use_cuda(path) or not path.name.startswith("test_"):
            statements = ast.parse(path.read_text(encoding="utf-8")).body
            imports = [node for node in statements if isinstance(node, ast.Import | ast.ImportFrom)]
            assert not optional & {ast.unparse(node).split()[1].split(".")[0] for node in imports}, path
