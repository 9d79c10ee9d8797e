"""An Adam step and Lorentz distances on an accelerator, by each path, beside geoopt if that is installed."""

import argparse
import functools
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
    ("PoincareBall", 1, (1_000_000, 10)),
    ("Sphere", 1, (500_000, 128)),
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


def distances(library: Any, x: torch.Tensor, y: torch.Tensor, all_pairs: bool) -> Callable[[], Any]:
    manifold = library.Lorentz().to(x.device)
    x, y = x.clone().requires_grad_(), y.clone().requires_grad_()
    if all_pairs and library is rt:
        return lambda: manifold.cdist(x, y).sum().backward()
    return lambda: manifold.dist(x[:, None] if all_pairs else x, y).sum().backward()


def timed(calls: dict[str, Callable[[], Any]], device: torch.device) -> dict[str, float]:
    def to_the_end(call: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: (call(), torch.get_device_module(device).synchronize())

    return interleaved_medians(
        {way: to_the_end(c) for way, c in calls.items()}, lambda _: None, rounds=3, calls=2
    )


def print_row(title: str, times: dict[str, float], ways: list[str], *more: str) -> None:
    cells = [f"{1e3 * times[way]:.3g} ms" if way in times else "–" for way in ("geoopt", *ways)]
    ratio = f"{times['geoopt'] / times['default']:.3g}×" if "geoopt" in times else "–"
    print(f"| {' | '.join([title, *cells, ratio, *more])} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu only tries the script out")
    parser.add_argument("--shrink", type=int, default=1, help="divide the workloads by this")
    arguments = parser.parse_args()
    device, shrink = torch.device(arguments.device), arguments.shrink
    on_cuda = device.type == "cuda"
    if on_cuda and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    peers = {"geoopt": importlib.import_module("geoopt")} if importlib.util.find_spec("geoopt") else {}
    ways: dict[str, dict[str, Any]] = {"default": {}, "stacked": {"fused": False}}
    ways |= {"CUDA graph": {"capturable": True}} if on_cuda else {}
    print(f"{torch.cuda.get_device_name(device) if on_cuda else device}, torch {torch.__version__}\n")
    print(
        f"| Adam | geoopt | {' | '.join(ways)} | Ratio | Of a copy's bandwidth |\n{'|---' * (len(ways) + 4)}|"
    )
    for name, count, shape in WORKLOADS:
        count, shape = (count // shrink, shape) if count > 1 else (1, (shape[0] // shrink, *shape[1:]))
        starts = getattr(rt, name)().random(count, *shape, device=device).detach()
        calls = {way: stepper(rt, name, starts, **options) for way, options in ways.items()}
        calls |= {who: stepper(peer, name, starts) for who, peer in peers.items()}
        times = timed(calls | {"copy": functools.partial(starts.clone().copy_, starts)}, device)
        # A step reads the point, gradient and momentum and writes two of them. A copy reads one and writes one.
        share = f"{5 / 2 * times['copy'] / times['default']:.0%}"
        print_row(f"{name}, {count:,} of {'×'.join(map(str, shape))}", times, list(ways), share)

    print("\n| Lorentz, forward and backward | geoopt | default | Ratio |\n|---|---|---|---|")
    for title, count, all_pairs in (("dist", 1_000_000 // shrink, False), ("cdist", 2048 // shrink, True)):
        x, y = rt.Lorentz().random(2, count, 65, device=device).detach()
        calls = {
            who: distances(library, x, y, all_pairs) for who, library in ({"default": rt} | peers).items()
        }
        print_row(f"{title}, {count:,}×65", timed(calls, device), ["default"])


if __name__ == "__main__":
    main()
