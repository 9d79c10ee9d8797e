"""Every Triton kernel compiles for real GPUs, with no spilled register and no TF32 product."""

import itertools
import re

import pytest
import torch
import triton
import triton.language as tl

import riemtorch as rt
from riemtorch.kernels.triton import launch, lorentz_cdist, lorentz_pairs
from riemtorch.manifolds.views import fit_to_weight
from riemtorch.optim.engine.backends.triton import TritonBackend
from tests.kernels.triton_builds.offline import compiling_for, resources
from tests.support.catalogue import sparse_rows, step_with

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
every_gpu = pytest.mark.parametrize("capability", [80, 90])
SMALLEST_SHARED_MEMORY = 48 * 1024  # what every GPU gives a program without being asked


class UncheckedBackend(TritonBackend):
    """Nothing runs here, so there is nothing to compare."""

    def __init__(self):
        super().__init__(self_tests=False)

    def serves(self, device):
        return True


def parameter(manifold, shape, dtype=torch.float32):
    points = manifold.random(shape, dtype=torch.promote_types(dtype, torch.float32)).detach()
    return rt.ManifoldParameter(manifold.cast(points, dtype).contiguous(), manifold)


def optimizer_of(params, kind=rt.optim.RiemannianAdam, **options):
    optimizer = kind(params, fused=True, **options)
    optimizer.backends = UncheckedBackend(), optimizer.backends[-1]
    return optimizer


def step(optimizer, sparse=False):
    params = optimizer.param_groups[0]["params"]
    gradients = [torch.ones_like(param) for param in params]
    step_with(optimizer, params, [gradient.to_sparse(1) if sparse else gradient for gradient in gradients])


def assert_sound(kernel):
    used = resources(kernel)
    assert (used["STACK"], used["LOCAL"]) == (0, 0), used
    assert kernel.metadata.shared <= SMALLEST_SHARED_MEMORY
    assert not re.search("tf32", kernel.asm["ptx"], re.IGNORECASE)


def assert_step_is_sound(capability, manifold, shape, dtype, sparse=False):
    with compiling_for(capability) as kernels:
        step(optimizer_of([parameter(manifold, shape, dtype)]), sparse)
    assert_sound(*kernels)


def row_cases():
    """Without --all each kernel is compiled for one tile, and the tiles take turns."""
    manifolds = {
        "sphere": rt.Sphere(),
        "ball": rt.PoincareBall(),
        "lorentz": rt.Lorentz(),
        "fixed": rt.FixedNorm(),
    }
    kernels = itertools.product(manifolds, DTYPES, [False, True], [80, 90])
    for turn, (name, dtype, sparse, capability) in enumerate(kernels):
        longest = launch.longest_row(dtype)
        widths = [2**power for power in range(3, longest.bit_length())]
        for width in widths:
            yield pytest.param(
                capability,
                manifolds[name],
                (2, width + (name == "lorentz")),
                dtype,
                sparse,
                id=f"{name}-{width}-{dtype}-{'sparse' if sparse else 'dense'}-{capability}",
                marks=[pytest.mark.slow] * (width != widths[turn % len(widths)]),
            )


@pytest.mark.parametrize(("capability", "manifold", "shape", "dtype", "sparse"), list(row_cases()))
def test_rows(capability, manifold, shape, dtype, sparse):
    assert_step_is_sound(capability, manifold, shape, dtype, sparse)


@every_gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sparse", [False, True])
def test_plain_parameters(capability, dtype, sparse):
    assert_step_is_sound(capability, rt.Euclidean(), (3, 3), dtype, sparse)


@every_gpu
@pytest.mark.parametrize(
    ("dtype", "columns"),
    [(dtype, p) for dtype in DTYPES for p in (16, 32, 64) if (dtype, p) != (torch.float64, 64)],
    ids=str,
)
@pytest.mark.parametrize("wide", [False, True])
def test_stiefel(capability, dtype, columns, wide):
    shape = torch.Size((columns, 128) if wide else (128, columns))
    assert_step_is_sound(capability, fit_to_weight(rt.Stiefel(), shape), shape, dtype)


@every_gpu
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(
    ("module", "width"), [(lorentz_pairs, 11), (lorentz_pairs, 65), (lorentz_pairs, 513), (lorentz_cdist, 11)]
)
def test_distances(capability, dtype, module, width):
    x = torch.zeros(1, 2, width, dtype=dtype)
    with compiling_for(capability) as kernels:
        distances, notes = module.forward(x, x, 1.0)
        module.backward(x, x, 1.0, notes, distances)
    assert len(set(kernels)) == 2
    for kernel in kernels:
        assert_sound(kernel)


@pytest.mark.parametrize("sparse", [False, True])
def test_options_counts_and_sizes_compile_nothing(sparse):
    """Left to itself, Triton compiles again for a 1, for a multiple of 16, and for an integer beyond 32 bits."""
    with compiling_for(90) as kernels:
        for rows, copies in [(1, 1), (16, 1), (37, 3), (5000, 16)]:
            params = [parameter(rt.Lorentz(1.0 + rows), (rows, 6 + copies % 4)) for _ in range(copies)]
            optimizer = optimizer_of(params, amsgrad=rows > 1)
            for lr, count in [(1, 0), (0.0, 15), (1e-3, 2**33)]:
                optimizer.param_groups[0].update(lr=lr, weight_decay=lr)
                optimizer.state[params[0]]["step"] = count
                step(optimizer, sparse)
            step(optimizer_of(params, rt.optim.RiemannianSGD, momentum=1, capturable=True), sparse)
    assert len(kernels) > 16
    assert len(set(kernels)) == 1


def test_the_sizes_of_a_sparse_gradient_and_of_distances_compile_nothing():
    table = parameter(rt.Sphere(), (50, 4))
    optimizer = optimizer_of([table])
    with compiling_for(90) as kernels:
        for count in (1, 16, 17, 4000):
            step_with(
                optimizer,
                [table],
                [sparse_rows(torch.randint(50, (count,)), torch.ones(count, 4), table.shape)],
            )
            x = torch.zeros(count * 11 + 1)[count % 2 :][: count * 11].view(1, count, 11)
            lorentz_pairs.forward(x, x, 1)
            lorentz_cdist.forward(x, x[:, :16], 2.5)
    assert len(set(kernels)) == 3


@triton.jit
def squared(x, side: tl.constexpr, precision: tl.constexpr):
    at = x + tl.arange(0, side)[:, None] * side + tl.arange(0, side)[None, :]
    tl.store(at, tl.dot(tl.load(at), tl.load(at), input_precision=precision))


@pytest.mark.parametrize(
    ("side", "precision", "registers"), [(16, None, None), (16, "tf32x3", None), (32, "ieee", 24)]
)
def test_the_checks_notice_tf32_and_spills(side, precision, registers):
    with compiling_for(80) as kernels:
        squared[(1,)](torch.zeros(1), side, precision, num_warps=1, maxnreg=registers)
    with pytest.raises(AssertionError, match="STACK" if registers else "tf32"):
        assert_sound(*kernels)
