import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support.catalogue import SPACES, seed_torch
from tests.support.paths import ROOT
from tests.support.processes import LOOPBACK, Processes
from tests.support.selection import left_out, may_use_cuda

ORDER = {
    "kernels": 0,
    "optim": 1,
    "manifolds": 3,
    "linalg": 3,
    "nn": 4,
    "embed": 5,
    "cli": 5,
    "integration": 6,
}

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    torch.set_num_threads(1)
    os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="passive")  # for child processes


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run slow tests, and every case of thinned ones")


def pytest_ignore_collect(collection_path, config):
    """`-m cuda` imports only the files that it needs, since others take packages that a GPU host may lack."""
    is_test = collection_path.match("test_*.py")
    return (is_test and config.option.markexpr == "cuda" and not may_use_cuda(collection_path)) or None


@pytest.hookimpl(trylast=True)  # so that it thins what -k and -m have left
def pytest_collection_modifyitems(config, items):
    omitted = set() if config.getoption("all") else left_out(items)
    config.hook.pytest_deselected(items=list(omitted))
    items[:] = [item for item in items if item not in omitted]
    # Workers get consecutive runs of tests. So the first compiles the CPU kernels, which the others load from
    # the cache later, while those start on geometry, which needs none. Each process group starts once, too.
    items.sort(key=lambda item: ORDER.get(item.path.relative_to(ROOT).parts[1], 2))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk torch's modules and all the tests
    gc.set_threshold(50_000)  # tracing makes objects by the million, and few cycles


def pytest_sessionfinish():
    gc.collect()
    gc.freeze()  # pytest collects five times more as it exits


@pytest.fixture(autouse=True)
def seed():
    seed_torch(0)


@pytest.fixture(scope="session")
def processes(tmp_path_factory):
    processes = Processes(tmp_path_factory)
    yield processes
    processes.stop()


@pytest.fixture
def group_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield
    gc.collect()  # a DDP wrapper that is freed after its group can deadlock with gloo's threads
    torch.distributed.destroy_process_group()


@pytest.fixture
def in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


ON_CUDA = [
    pytest.mark.cuda,
    # Advice from torch: when a backward pass starts with a product, and when Inductor compiles one.
    pytest.mark.filterwarnings("ignore:.*there was no current CUDA context"),
    pytest.mark.filterwarnings("ignore:TensorFloat32 tensor cores"),
]


@pytest.fixture(params=["cpu", *[pytest.param("cuda", marks=ON_CUDA)] * torch.cuda.is_available()])
def device(request):
    """Run the test on each device, as the default one."""
    if request.param == "cpu":
        yield request.param
        return
    # A manifold with tensors of its own makes its points where those are.
    holders = torch.nn.ModuleList(space.manifold for space in SPACES.values() if space.manifold.device)
    holders.to(request.param)
    with torch.device(request.param):
        yield request.param
    holders.cpu()
