"""How an Adam step's time and memory grow with its size, and how near the kernels come to the memory's speed.

Each case runs in a process of its own. Its memory is the most that a step adds to the resident
parameters, gradients and state, which Linux alone reports.
"""

import ctypes
import multiprocessing
import re
from pathlib import Path

import torch
from timing import THREADS, interleaved_medians, start_report

import riemtorch as rt

# A manifold, the number of parameters and their shape at 1× and at 10×, and the option `fused`.
GROWTH = [
    ("Lorentz", (1, (100_000, 65)), (1, (1_000_000, 65)), None),
    ("Stiefel", (1024, (16, 4)), (10_240, (16, 4)), None),
    ("Stiefel", (64, (128, 32)), (640, (128, 32)), None),
    ("Stiefel", (64, (128, 32)), (640, (128, 32)), False),
    ("Stiefel", (1, (3000, 50)), (1, (30_000, 50)), None),
    ("SymmetricPositiveDefinite", (1, (2048, 8, 8)), (1, (20_480, 8, 8)), None),
]
TABLES, ROWS = (100_000, 1_000_000, 10_000_000), 520
STREAMS = [("PoincareBall", (1_000_000, 10)), ("Lorentz", (1_000_000, 65)), ("Sphere", (500_000, 128))]


def resident(field: str) -> float:
    match = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(match[1]) / 1024 if match else float("nan")


def parameters(manifold: str, count: int, shape: tuple[int, ...]) -> list[torch.Tensor]:
    space = getattr(rt, manifold)()
    params: list[torch.Tensor] = [
        rt.ManifoldParameter(space.random(shape).contiguous(), space) for _ in range(count)
    ]
    for param in params:
        param.grad = torch.randn(shape)
    return params


def time_and_memory(manifold: str, count: int, shape: tuple[int, ...], fused: bool | None) -> str:
    torch.set_num_threads(THREADS)
    optimizer = rt.optim.RiemannianAdam(parameters(manifold, count, shape), fused=fused)
    optimizer.step()
    release_free_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = resident("VmRSS")
    seconds = interleaved_medians({"step": optimizer.step}, lambda _: None, rounds=5, calls=3)["step"]
    return f"{1e3 * seconds:.3g} ms, {resident('VmHWM') - before:.0f} MB"


def release_free_memory() -> None:
    """Or the allocator would serve later steps from what the first one left behind."""
    ctypes.CDLL(None).malloc_trim(0)


def sparse_step(size: int) -> float:
    table = rt.ManifoldParameter(torch.zeros(size, 10), rt.PoincareBall())
    optimizer = rt.optim.RiemannianAdam([table])

    def next_gradient(_: str) -> None:
        rows = torch.randint(size, (1, ROWS))
        table.grad = torch.sparse_coo_tensor(rows, torch.randn(ROWS, 10), table.shape, check_invariants=False)

    return interleaved_medians({"step": optimizer.step}, next_gradient, rounds=5, calls=100)["step"]


def bandwidths(manifold: str, shape: tuple[int, int]) -> tuple[float, float]:
    """In GB/s. A step reads the point, gradient and momentum, and writes the first and last."""
    (param,) = parameters(manifold, 1, shape)
    source, target = torch.randn(shape), torch.zeros(shape)
    calls = {"step": rt.optim.RiemannianAdam([param]).step, "copy": lambda: target.copy_(source)}
    times = interleaved_medians(calls, lambda _: None, rounds=5, calls=2)
    return (5 * param.nbytes + 8 * len(param)) / times["step"] / 1e9, 2 * source.nbytes / times["copy"] / 1e9


def main() -> None:
    start_report("Workload at 1×", "Time and added memory", "At 10×")
    for manifold, small, large, fused in GROWTH:
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            cells = [pool.apply(time_and_memory, (manifold, *size, fused)) for size in (small, large)]
        name = f"{manifold}, {small[0]:,} of {'×'.join(map(str, small[1]))}{'' if fused is None else ', fused=False'}"
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    start_report("Rows of a ball table", f"A sparse step of {ROWS} rows")
    for size in TABLES:
        print(f"| {size:,} | {1e6 * sparse_step(size):.0f} µs |", flush=True)
    start_report("Dense table", "Step", "Copy", "Share")
    for manifold, shape in STREAMS:
        step, copy = bandwidths(manifold, shape)
        print(
            f"| {manifold} {shape[0]:,}×{shape[1]} | {step:.0f} GB/s | {copy:.0f} GB/s | {step / copy:.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
