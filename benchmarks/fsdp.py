"""Count the bytes of a step under FSDP2, on gloo processes over the loopback device. Each is the worst rank's.

Traffic is what a rank receives from the others in `step`. Temporary memory is the peak of the tensors that `step`
makes, without the workspace inside one operation. Both are of the cheapest of three steps after the first.
"""

import argparse
import copy
import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import riemtorch as rt

# An optimizer for a model, and whether the weights are on Stiefel.
CASES: dict[str, tuple[Callable[[nn.Module], Any], bool]] = {
    "Muon": (lambda model: rt.optim.Muon(model.parameters(), lr=0.01), False),
    "LAMB": (lambda model: rt.optim.LAMB(model.parameters(), lr=0.01), False),
    "Shampoo": (lambda model: rt.optim.Shampoo(model.parameters(), lr=0.01), False),
    "SOAP": (lambda model: rt.optim.SOAP(model.parameters(), lr=0.01), False),
    "PSGD": (lambda model: rt.optim.PSGD(model.parameters(), lr=0.01), False),
    "Adam on Stiefel": (lambda model: rt.optim.RiemannianAdam(model.parameters(), lr=0.01), True),
    "KFAC": (lambda model: rt.optim.KFAC(model, lr=0.01), False),
    "torch's AdamW on Stiefel": (lambda model: torch.optim.AdamW(model.parameters(), lr=0.01), True),
}


class Bytes(NamedTuple):
    """As multiples of the parameters' bytes."""

    traffic: float
    state: float
    temporary: float


class Meter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.received = self.alive = self.peak = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operations on the shards
        result = op(*args, **kwargs or {})
        if "c10d" in op.namespace:
            self.received += _received(op.overloadpacket.__name__, args)
        known = _storages((args, kwargs))
        for address, storage in _storages(result).items():
            if address not in known:
                self.alive += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.alive)
        return result

    def _release(self, size: int) -> None:
        self.alive -= size


def _storages(tree: Any) -> dict[int, Any]:
    tensors = (x for x in tree_leaves(tree) if type(x) in (torch.Tensor, nn.Parameter) and not x.is_meta)
    return {x.untyped_storage().data_ptr(): x.untyped_storage() for x in tensors}


def _received(name: str, args: Any) -> int:
    if name == "alltoall_base_":
        output, _, processes, sizes = args[:4]
        return (sum(sizes) - sizes[dist.ProcessGroup.unbox(processes).rank()]) * output.itemsize
    if name == "allgather_":
        return sum(x.nbytes for x in args[0][0][1:])
    if name == "all_gather_into_tensor":
        return args[0].nbytes * (args[1] - 1)
    if name == "allreduce_":  # as a ring does it
        ranks = dist.ProcessGroup.unbox(args[1]).size()
        return 2 * sum(x.nbytes for x in args[0]) * (ranks - 1) // ranks
    if name in ("wait_tensor", "_wrap_tensor_autograd"):
        return 0
    raise NotImplementedError(f"the traffic of {name} is not counted")


def measure(case: str, mesh: Any, layers: int, width: int) -> tuple[Bytes, float]:
    """Return this rank's bytes, and the largest difference of a weight from one process's."""
    make, on_stiefel = CASES[case]
    torch.manual_seed(0)
    single = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers))).double()
    for layer in single:
        nn.init.orthogonal_(layer.weight)
        if on_stiefel:
            rt.constrain(layer, "weight", rt.Stiefel())
    model = fully_shard(copy.deepcopy(single), mesh=mesh)
    optimizer, reference, meters = make(model), make(single), [Meter() for _ in range(4)]
    for meter in meters:
        # Every rank takes the whole batch, so that the gradient's sum adds no rounding.
        inputs, targets = torch.randn(2, 2 * width, width, dtype=torch.float64)
        for network, copies in ((model, 1), (single, mesh.size() if case == "KFAC" else 1)):
            network.zero_grad()
            nn.functional.mse_loss(network(inputs.repeat(copies, 1)), targets.repeat(copies, 1)).backward()
        with meter:
            optimizer.step()
        reference.step()
    state = [x for own in optimizer.state.values() for x in own.values() if torch.is_tensor(x)]
    counts = (
        min(meter.received for meter in meters[1:]),
        sum((x.to_local() if isinstance(x, DTensor) else x).nbytes for x in state),
        min(meter.peak for meter in meters[1:]),
    )
    pairs = zip(model.parameters(), single.parameters(), strict=True)
    difference = max((ours.full_tensor() - theirs).abs().max().item() for ours, theirs in pairs)
    return Bytes(*(count / (8 * layers * width**2) for count in counts)), difference


def _run(rank: int, ranks: int, store: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, world_size=ranks, rank=rank)
    mesh = init_device_mesh("cpu", (ranks,))
    for case in options.cases:
        counts, difference = measure(case, mesh, options.layers, options.width)
        worst = torch.tensor([*counts, difference])
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        if rank == 0:
            print("| {} | {} | {:.3f} | {:.3f} | {:.2f} | {:.0e} |".format(case, ranks, *worst), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--width", type=int, default=64)
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    print("Bytes per rank, as multiples of the parameters' bytes\n")
    print("| Optimizer | Ranks | Traffic | State | Temporary | Difference from one process |")
    print("|---|---|---|---|---|---|", flush=True)
    for ranks in options.ranks:
        with tempfile.TemporaryDirectory() as folder:
            arguments = (ranks, Path(folder, "store").as_uri(), options)
            # Forked ranks skip the interpreter's shutdown, in which a gloo thread can abort the process.
            torch.multiprocessing.start_processes(_run, arguments, ranks, start_method="forkserver")
