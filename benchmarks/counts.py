"""Count what an Adam step would launch and move on a GPU, with no GPU. Run it with TRITON_INTERPRET=1.

A torch operation counts as one launch, and as reading its inputs and writing its outputs once. Views and
allocations are free. A Triton kernel's traffic is every load and store that its interpreter carries out.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import geoopt
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

import riemtorch as rt

WORKLOADS = [
    ("Euclidean Stiefel, 8×64×16", "EuclideanStiefel", 1, (8, 64, 16)),
    ("The same, as 8 parameters", "EuclideanStiefel", 8, (64, 16)),
    ("Lorentz, 512×65", "Lorentz", 1, (512, 65)),
    ("Ball, 512×64", "PoincareBall", 1, (512, 64)),
    ("Sphere, 512×64", "Sphere", 1, (512, 64)),
    ("Plain, 512×64", "Euclidean", 1, (512, 64)),
]
FREE = {"_unsafe_view", "promote_types", "empty", "empty_like", "new_empty", "_record_function_enter_new"}


@dataclass
class Tally:
    launches: int = 0
    bytes: int = 0


class Operations(TorchDispatchMode):
    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self.tally = tally

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operation(*args, **(kwargs or {})), operation.overloadpacket.__name__
        copies_itself = name == "copy_" and args[0].data_ptr() == args[1].data_ptr()
        if operation.namespace == "aten" and not (operation.is_view or name in FREE or copies_itself):
            read = args[1:] if name == "copy_" else args
            written = args[0] if name.startswith("_foreach") and result is None else result
            self.tally.launches += 1
            self.tally.bytes += sum(
                distinct_bytes(t) for t in tree_leaves((read, written)) if torch.is_tensor(t)
            )
        return result


def distinct_bytes(tensor: torch.Tensor) -> int:
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return torch.Size(sizes).numel() * tensor.itemsize


@contextmanager
def counting() -> Iterator[Tally]:
    tally, builder = Tally(), interpreter.InterpreterBuilder
    launch, load, store = (
        interpreter.GridExecutor.__call__,
        builder.create_masked_load,
        builder.create_masked_store,
    )

    def counted_launch(*args: Any, **kwargs: Any) -> None:
        tally.launches += 1
        with _disable_current_modes():  # the interpreter's own copies are not the kernel's
            launch(*args, **kwargs)

    def counted(access: Callable[..., Any], mask_at: int) -> Callable[..., Any]:
        def call(self: Any, *args: Any) -> Any:
            tally.bytes += (
                int((args[mask_at].data != 0).sum()) * args[0].get_element_ty().primitive_bitwidth // 8
            )
            return access(self, *args)

        return call

    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", counted_launch),
        mock.patch.multiple(
            builder, create_masked_load=counted(load, 1), create_masked_store=counted(store, 2)
        ),
        Operations(tally),
    ):
        yield tally


def count(library: Any, name: str, starts: torch.Tensor, **options: Any) -> str:
    manifold = getattr(library, name)()
    params = [
        torch.nn.Parameter(start.clone())
        if name == "Euclidean"
        else library.ManifoldParameter(start.clone(), manifold=manifold)
        for start in starts
    ]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = library.optim.RiemannianAdam(params, **options)
    optimizer.step()
    for _ in range(
        2
    ):  # under a dispatch mode the step takes the masks that a GPU does, and first allocates for them
        with counting() as tally:
            optimizer.step()
    return f"{tally.launches}, {tally.bytes / starts.nbytes:.3g}"


def main() -> None:
    torch.manual_seed(0)
    print("Launches, and traffic in sizes of the parameters\n")
    print("| Workload | geoopt | Stacked | Triton |\n|---|---|---|---|")
    for title, name, copies, shape in WORKLOADS:
        starts = getattr(rt, name)().random(copies, *shape).detach().contiguous()
        cells = (
            count(geoopt, name, starts),
            *(count(rt, name, starts, fused=fused) for fused in (False, True)),
        )
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
