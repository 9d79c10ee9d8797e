"""Every public class and function documents its arguments and has an example, which prints what it says."""

import dataclasses
import doctest
import enum
import importlib
import inspect
import re
import typing

import pytest
import torch

import riemtorch as rt
from tests.support.paths import ROOT

MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "riemtorch").rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]
PUBLIC_MODULES = [
    "riemtorch",
    "riemtorch.embed",
    "riemtorch.kernels",
    "riemtorch.linalg",
    "riemtorch.manifolds",
    "riemtorch.manifolds.lorentz.math",
    "riemtorch.manifolds.stereographic.math",
    "riemtorch.nn",
    "riemtorch.nn.plane_features",
    "riemtorch.optim",
    "riemtorch.optim.engine",
    "riemtorch.optim.engine.mixin",
    "riemtorch.optim.psgd",
    "riemtorch.samplers",
    "riemtorch.utils",
]


@pytest.mark.parametrize("name", MODULES)
def test_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # An example sees only the two imports that every page of the manual starts with.
    failed, tried = doctest.testmod(
        importlib.import_module(name),
        globs={"torch": torch, "rt": rt},
        optionflags=doctest.NORMALIZE_WHITESPACE,
    )
    assert tried and not failed


@pytest.mark.parametrize("name", PUBLIC_MODULES)
def test_public_names_are_documented(name):
    public = public_objects(importlib.import_module(name))
    faults = [f"{key}: {fault}" for key, value in public.items() for fault in documentation_faults(value)]
    assert public and not faults, "\n".join(faults)


def test_gaps_in_a_docstring_are_found():
    class Documented:
        """A class.

        Args:
            a: One of the arguments, whose text goes on:
                b: is not an entry.

        Examples:
            >>> 1
            1
        """

        def __init__(self, a, b, *rest): ...

    class Heir(Documented): ...

    assert documentation_faults(Documented) == ["Args lacks b, rest"]
    assert documentation_faults(Heir) == ["no docstring of its own", "no example", "Args lacks a, b, rest"]


def public_objects(module):
    """Return the classes and functions of riemtorch that a module exports."""
    names = getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")])
    home = "riemtorch" if hasattr(module, "__all__") else module.__name__
    values = {name: getattr(module, name) for name in names}
    return {
        name: value
        for name, value in values.items()
        if (inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value)))
        and value.__module__.startswith(home)
    }


def documentation_faults(value):
    text = inspect.cleandoc(value.__doc__ or "")  # a class does not inherit `__doc__`
    faults = []
    if not text or text.startswith(f"{value.__name__}("):  # what a named tuple or dataclass is given
        faults.append("no docstring of its own")
    if ">>> " not in section(text, "Examples"):
        faults.append("no example")
    documented = entries(section(text, "Args"))
    if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        documented |= entries(section(text, "Attributes")) | fields_with_docstrings(value)
    if missing := [name for name in argument_names(value) if name not in documented]:
        faults.append(f"Args lacks {', '.join(missing)}")
    return faults


def argument_names(value):
    if not inspect.isclass(value):
        return list(inspect.signature(value).parameters)
    if issubclass(value, enum.Enum) or typing.Protocol in value.__bases__:  # neither has a constructor
        return []
    # The nearest constructor that riemtorch wrote. Of `__new__` and `__init__`, one may only pass arguments on.
    for kind in value.__mro__:
        methods = [getattr(kind, name) for name in ("__init__", "__new__") if name in vars(kind)]
        if methods and kind.__module__.startswith(("riemtorch", __name__)):
            return max(
                (list(inspect.signature(method).parameters)[1:] for method in methods), key=count_named
            )
    return []


def count_named(names):
    return len(set(names) - {"args", "kwargs"})


def section(text, title):
    found = re.search(rf"^{title}:\n((?: .*\n|\n)*)", text + "\n", re.MULTILINE)
    return found[1] if found else ""


def entries(text):
    """Return the names that have an entry. Options that are described elsewhere may share one: `a, b: See …`."""
    heads = re.findall(r"^ {4}\*{0,2}(\w+(?:, \w+)*)(?: \(.*?\))?:", text, re.MULTILINE)
    return {name for head in heads for name in head.split(", ")}


def fields_with_docstrings(record):
    sources = [inspect.getsource(kind) for kind in record.__mro__ if kind.__module__.startswith("riemtorch")]
    return set(re.findall(r'^ {4}(\w+): .*\n {4}"""', "".join(sources), re.MULTILINE))
