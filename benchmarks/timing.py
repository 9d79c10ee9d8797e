"""Time several contenders in one run."""

import json
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

THREADS = 2


def interleaved_medians(
    contenders: dict[str, Callable[[], object]], before: Callable[[str], None], rounds: int, calls: int
) -> dict[str, float]:
    """Median seconds of a call. Contenders take turns of `calls` calls, and `before` runs untimed ahead of each."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds + 1):
        for name, call in contenders.items():
            for _ in range(calls):
                before(name)
                start = time.perf_counter()
                call()
                if turn:  # the first turn warms up
                    samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in samples.items()}


def timed_training(
    model: Any, optimizer: torch.optim.Optimizer, steps: int, warm_up: int, clock: Callable[[], float]
) -> tuple[float, float]:
    """The final validation loss, and the seconds of training. The lr falls linearly over the second half."""
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, 1, 2 * (1 - step / steps))
    )
    start = clock()
    for _ in range(steps):
        optimizer.zero_grad()
        model.training_loss().backward()
        optimizer.step()
        schedule.step()
    seconds = clock() - start
    return model.validation_loss(), seconds


def run_embed(*arguments: object) -> tuple[dict, float, float]:
    """Run `riemtorch embed`, and return its JSON, its seconds and its peak memory in GB."""
    # The child reports its own peak: what `wait4` gives would include this process's at the fork.
    program = "from riemtorch.cli import main; main(); print(open('/proc/self/status').read())"
    command, start = [sys.executable, "-c", program, "embed", "--json", *arguments], time.perf_counter()
    output = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout
    seconds, (result, _, status) = time.perf_counter() - start, output.partition("\n")
    return json.loads(result), seconds, int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next(
        (line.split(": ")[1] for line in lines if line.startswith("model name")), platform.processor()
    )
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def start_report(*columns: str) -> None:
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    print(f"\n{machine()}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def table_row(
    name: str, times: dict[str, float], peers: tuple[str, ...], target: float | None, rival: str = ""
) -> None:
    """The ratio is to `rival`, and by default to the fastest peer."""
    cells = [f"{1e3 * times[who]:.3g} ms" if who in times else "–" for who in (*peers, "riemtorch")]
    theirs = times[rival] if rival else min(times[who] for who in peers if who in times)
    cells += [f"{theirs / times['riemtorch']:.3g}×", f"{target}×" if target else "–"]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
