"""Which cases a run without `--all` leaves out, so that it stays within minutes."""

import random
import re
from collections import Counter, defaultdict


def may_use_cuda(path):
    """Whether a file has a test that takes the `device` fixture, or is marked by hand."""
    signs = r'def test\w*\([^)]*\bdevice\b|usefixtures\([^)]*"device"|mark\.cuda'
    return path.parent.name == "triton" or bool(re.search(signs, path.read_text(encoding="utf-8")))


def is_slow(item):
    marks = {mark.name for mark in item.iter_markers()}
    return "slow" in marks or {"cuda", "slow_on_cuda"} <= marks


def left_out(items):
    omitted, products = set(filter(is_slow, items)), defaultdict(list)
    for item in items:
        if item not in omitted and item.get_closest_marker("thinned"):
            products[item.function, item.callspec.params.get("device")].append(item)
    for cases in products.values():
        values = {case: [(name, id(value)) for name, value in case.callspec.params.items()] for case in cases}
        omitted |= set(cases) - cover(values, **cases[0].get_closest_marker("thinned").kwargs)
    return omitted


def cover(values, times=1):
    """Few cases among which each value occurs that many times, if it does among all. Always the same ones."""
    candidates, chosen = list(values), set()
    random.Random(0).shuffle(candidates)  # or every optimizer would meet the first space
    wanted = Counter({value: times for case in values.values() for value in case})

    def gain(case):
        return sum(wanted[value] for value in values[case])

    while candidates and gain(best := max(candidates, key=gain)):
        candidates.remove(best)
        chosen.add(best)
        wanted -= Counter(values[best])
    return chosen
