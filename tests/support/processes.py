"""Gloo processes on the loopback device, which run any function of the tests together."""

import datetime
import multiprocessing
import os
import sys
import traceback
import warnings

import torch
from torch import distributed as dist

RANKS = 2
# One clean process imports them, and all ranks are forked from it.
_SLOW_IMPORTS = [
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint.state_dict",
    "pytest",
]


class Processes:
    def __init__(self, folders, ranks=RANKS):
        self._folders, self._ranks, self._pipes, self._workers = folders, ranks, [], []

    def run(self, function, *arguments):
        if not self._workers:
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
        for worker in self._workers:
            worker.kill()
            worker.join()
        self._pipes, self._workers = [], []

    def _start(self):
        context, store = multiprocessing.get_context("forkserver"), self._folders.mktemp("store") / "file"
        context.set_forkserver_preload(_SLOW_IMPORTS)
        for rank in range(self._ranks):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            self._workers.append(
                context.Process(target=_serve, args=(rank, self._ranks, store, theirs), daemon=True)
            )
            self._workers[-1].start()
            theirs.close()


def _serve(rank, ranks, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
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
            return
        pipe.send(None)
