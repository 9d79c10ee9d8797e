import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import torch

import riemtorch as rt

PACKAGE = Path(rt.__file__).parent
LAYERS = [
    "torch_private",
    "devices",
    "linalg",
    "kernels",
    "tensors",
    "manifolds",
    "utils",
    "nn",
    "optim",
    "constraining",
    "samplers",
    "aliases",
    "embed",
    "cli",
]


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if layer.startswith("__"):
            continue
        for module in imported_modules(path):
            top, _, rest = module.partition(".")
            if top == "riemtorch":
                other = rest.partition(".")[0]
                # A name of the top-level package stands on all that it exports.
                assert LAYERS.index(other if other in LAYERS else "optim") <= LAYERS.index(layer), (
                    path,
                    module,
                )


def test_modules_import_each_other_in_no_cycle():
    """Imports inside functions and for type checkers count too."""
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
    }
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imported_modules(path)}
        for module, path in paths.items()
    }
    assert "riemtorch.manifolds.base" in graph["riemtorch.manifolds.views"]
    graphlib.TopologicalSorter(graph).prepare()  # a CycleError names the modules


def test_rules_know_no_manifold_and_have_no_step_loop():
    rules = [
        path
        for path in (PACKAGE / "optim").rglob("*.py")
        if not {"engine", "foreign", "solvers"} & set(path.relative_to(PACKAGE).parts)
    ]
    assert rules
    for path in rules:
        assert not [
            module for module in imported_modules(path) if module.startswith("riemtorch.manifolds")
        ], path
        assert "def step(" not in path.read_text(encoding="utf-8"), path


def test_no_optimizer_names_a_curved_manifold():
    curved = set(rt.manifolds.__all__) - {"Manifold", "Euclidean"}
    for path in (PACKAGE / "optim").rglob("*.py"):
        assert not curved & {module.rpartition(".")[2] for module in imported_modules(path)}, path


def test_importing_loads_no_heavy_library():
    heavy = {"numba", "triton", "matplotlib", "scipy", "torch._dynamo"}
    code = f"import sys, riemtorch.cli; print(*{heavy} & set(sys.modules))"
    assert (
        subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, check=True
        ).stdout.split()
        == []
    )


def test_one_package_touches_the_private_parts_of_torch():
    """A private name is used on `self`, or defined in the package, or a named tuple's."""
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}
    trees = {path: tree for path, tree in trees.items() if path.parent.name != "torch_private"}
    ours = {"_make", "_replace", "_asdict", "_fields", "_field_defaults"}
    for node in (node for tree in trees.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            ours.add(node.name)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            ours.add(node.attr)
    ours -= {name for kind in (torch, torch.Tensor, torch.nn.Module()) for name in dir(kind)}
    for path, tree in trees.items():
        names = {
            name
            for module in imported_modules(path)
            if module.startswith("torch")
            for name in module.split(".")
        }
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
                names.add(node.attr)
        assert not {name for name in names - ours if name[0] == "_" and not name.endswith("__")}, path


def test_the_plan_names_no_back_end_and_one_folder_knows_of_other_processes():
    engine = PACKAGE / "optim" / "engine"
    backends = [module for module in imported_modules(engine / "plan.py") if ".backends." in module]
    assert {module.split(".")[4] for module in backends} == {"base"}
    for path in engine.rglob("*.py"):
        modules = [
            name
            for name in imported_modules(path)
            if re.match(r"torch.distributed|riemtorch.tensors.shards", name)
        ]
        assert not modules or path.parent.name == "distributed", path
