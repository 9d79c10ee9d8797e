"""Child processes that start with torch imported: one for a script, or gloo's ranks on the loopback device."""

import contextlib
import datetime
import faulthandler
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import torch
from torch import distributed as dist

RANKS = 2
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# One clean process imports them, and all children are forked from it.
_SLOW_IMPORTS = [
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint.state_dict",
    "pytest",
]
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(_SLOW_IMPORTS)


def run_script(code, *arguments, **environment):
    """Run it as `python -c` does, in a process that has imported neither riemtorch nor numba. Return its output."""
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        child = _CONTEXT.Process(target=_execute, args=(code, arguments, os.environ | environment, out, err))
        child.start()
        child.join(300)
        child.kill()
        assert child.exitcode == 0, err.read_text(encoding="utf-8")
        return out.read_text(encoding="utf-8")


def _execute(code, arguments, environment, *outputs):
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    assert not {"riemtorch", "numba"} & sys.modules.keys()
    os.environ.update(environment)
    sys.argv = ["-c", *map(str, arguments)]
    exec(code, {"__name__": "__main__"})


class Processes:
    def __init__(self, folders, ranks=RANKS):
        self._folders, self._ranks, self._pipes, self._parent = folders, ranks, [], None

    def run(self, function, *arguments):
        if self._parent is None:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send((function, arguments))
            errors = [pipe.recv() if pipe.poll(120) else "no answer" for pipe in self._pipes]
        except (EOFError, OSError):
            errors = ["a process died"]
        if any(errors):
            self.stop()  # they may be out of step with each other
            raise AssertionError("\n".join(filter(None, errors)))

    def stop(self):
        if self._parent is not None:
            self._parent.terminate()
            self._parent.join()
        self._pipes, self._parent = [], None

    def _start(self):
        self._pipes, theirs = zip(*(_CONTEXT.Pipe() for _ in range(self._ranks)), strict=True)
        self._parent = _CONTEXT.Process(
            target=_fork_ranks, args=(self._folders.mktemp("store") / "file", theirs)
        )
        self._parent.start()
        for pipe in theirs:
            pipe.close()


def _fork_ranks(store, pipes):
    """Load the package and numba once for all ranks, and kill them when told to stop or when one ends."""
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    # Ranks outnumber the cores, and run a fifth faster if a thread that wakes does not push another aside.
    with contextlib.suppress(AttributeError, OSError):  # only Linux has this policy
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)
    importlib.import_module("tests.support.parallel_training")
    importlib.import_module("riemtorch.kernels.cpu.launch").sequence.kernel()
    gc.freeze()
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=_serve, args=(i, len(pipes), store, pipe)) for i, pipe in enumerate(pipes)]
    for rank in ranks:
        rank.start()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        wait([rank.sentinel for rank in ranks])
    finally:
        for rank in ranks:
            rank.kill()


def _serve(rank, ranks, store, pipe):
    faulthandler.enable()  # or a crash would leave no trace
    patience = datetime.timedelta(seconds=40)
    dist.init_process_group("gloo", store.as_uri(), patience, ranks, rank)
    while True:
        function, arguments = pipe.recv()
        torch.manual_seed(0)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", RuntimeWarning)
                warnings.filterwarnings("error", ".*projected onto")
                function(*arguments)
        except BaseException:
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)
