"""An Adam step on an accelerator: eager, compiled and as a CUDA graph, beside geoopt if that is installed."""

import argparse
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from timing import interleaved_medians

import riemtorch as rt

WORKLOADS = [
    ("EuclideanStiefel", 1, (4096, 64, 16)),
    ("EuclideanStiefel", 4096, (64, 16)),
    ("Lorentz", 1, (1_000_000, 65)),
]


def stepper(library: Any, name: str, starts: torch.Tensor, **options: Any) -> Callable[[], Any]:
    manifold = getattr(library, name)().to(starts.device)
    params = [library.ManifoldParameter(start.contiguous().clone(), manifold=manifold) for start in starts]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = library.optim.RiemannianAdam(params, lr=1e-3, **options)
    if not options.get("capturable"):
        return optimizer.step
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # a capture needs warm libraries, and the first step's checks behind it
        for _ in range(3):
            optimizer.step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    return lambda alive=optimizer: graph.replay()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu only tries the script out")
    device = torch.device(parser.parse_args().device)
    on_cuda = device.type == "cuda"
    if on_cuda and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    peer = importlib.import_module("geoopt") if importlib.util.find_spec("geoopt") else None
    ways = {"eager": {}, "compiled": {"compile": True}} | (
        {"CUDA graph": {"capturable": True}} if on_cuda else {}
    )
    print(f"{torch.cuda.get_device_name(device) if on_cuda else device}, torch {torch.__version__}\n")
    print(f"| Workload | geoopt | {' | '.join(ways)} | Best ratio |\n{'|---' * (len(ways) + 3)}|")

    def to_the_end(step: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: (step(), torch.cuda.synchronize() if on_cuda else None)

    for name, count, shape in WORKLOADS:
        starts = getattr(rt, name)().random(count, *shape).detach().to(device)
        steps = {way: stepper(rt, name, starts, **options) for way, options in ways.items()}
        steps |= {"geoopt": stepper(peer, name, starts)} if peer else {}
        times = interleaved_medians(
            {way: to_the_end(s) for way, s in steps.items()}, lambda _: None, rounds=3, calls=2
        )
        cells = [f"{1e3 * times[way]:.3g} ms" if way in times else "–" for way in ("geoopt", *ways)]
        ratio = f"{times['geoopt'] / min(times[way] for way in ways):.3g}×" if peer else "–"
        print(
            f"| {name}, {count:,} of {'×'.join(map(str, shape))} | {' | '.join(cells)} | {ratio} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
