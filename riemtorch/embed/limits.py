"""Refuse work that cannot fit, before its memory is spent. `io/reading/limits.py` bounds the input itself."""

import os
from pathlib import Path

from riemtorch.embed.errors import InputError

MOST_CLOSURE_EDGES = 500_000_000
MOST_DIMENSIONS = 4096
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
BYTES_A_PAIR = 12  # the closure, its renumbered copy, and room to grow while it is built


def check_closure(size: int, qualifier: str = "at least") -> None:
    remedy = "pass --no-closure (closure=False) to embed the direct edges, or embed a shallower part"
    if size > MOST_CLOSURE_EDGES:
        raise InputError(
            f"the transitive closure has {qualifier} {size:,} edges, and the limit is {MOST_CLOSURE_EDGES:,}: "
            + remedy
        )
    check_memory(size * BYTES_A_PAIR, f"a transitive closure of {qualifier} {size:,} edges", remedy)


def check_memory(needed: int, purpose: str, remedy: str) -> None:
    if needed > (available := _memory()):
        raise InputError(
            f"{purpose} needs about {needed / 1e9:,.1f} GB, and this machine has {available / 1e9:,.1f}: {remedy}"
        )


def check_training(needed: int, nodes: int, dim: int) -> None:
    check_memory(
        needed,
        f"training {nodes:,} nodes in {dim:,} dimensions",
        "pass a smaller --dim, or embed a part of the graph",
    )


def _memory() -> float:
    try:
        sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    except (AttributeError, ValueError):  # Windows does not say
        return float("inf")
    limits = [Path(path).read_text().strip() for path in _CONTAINER_LIMITS if os.access(path, os.R_OK)]
    return min(sizes + [int(limit) for limit in limits if limit.isdigit()])
