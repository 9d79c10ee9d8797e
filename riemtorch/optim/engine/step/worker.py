"""A background thread that computes pure functions ahead of need."""

import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from riemtorch.devices import Download


class Call(NamedTuple):
    """A call function(tensor, *settings), which a rule can run in the background through `Inputs.services`.

    Args:
        function: A pure function of a CPU tensor and the settings.
        settings: Its further arguments. They are plain data, so that equal calls compare equal.

    Examples:
        >>> cube = rt.optim.engine.Call(torch.linalg.matrix_power, (3,))
        >>> cube.function(torch.tensor([[2.0]]), *cube.settings)
        tensor([[8.]])
    """

    function: Callable[..., Any]
    settings: tuple[Any, ...]


class _Job(NamedTuple):
    call: Call
    argument: Callable[[], Tensor]
    future: Future[Any]


class Worker:
    """Runs calls ahead of time on a CPU thread, which starts with the first call.

    It is only a cache: `finish` gives the same result whether or not the call was started. So a checkpoint needs
    the calls' arguments, but not their results.
    """

    def __init__(self) -> None:
        self._jobs: dict[Hashable, _Job] = {}
        self._pool: ThreadPoolExecutor | None = None
        self._thread: int | None = None
        self._process = os.getpid()

    def start(self, key: Hashable, call: Call, stack: Download, index: int) -> None:
        """Begin the call on one entry of a stack. Only the background thread waits for its copy to reach the host."""
        self._forget_after_fork()
        if self._pool is None:
            self._pool = ThreadPoolExecutor(1, "riemtorch-worker", self._set_up_thread)
        if key in self._jobs:
            self._jobs[key].future.cancel()

        def argument() -> Tensor:
            return stack.wait()[index]

        self._jobs[key] = _Job(
            call, argument, self._pool.submit(lambda: call.function(argument(), *call.settings))
        )

    def finish(self, key: Hashable, call: Call, argument: Tensor) -> Any:
        """Wait for the result for an argument on the CPU, or raise the call's error."""
        self._forget_after_fork()
        job = self._jobs.get(key)
        if job is None or job.call != call or not torch.equal(job.argument(), argument):
            self.start(key, call, Download(argument[None]), 0)
        return self._jobs.pop(key).future.result()

    def stop(self) -> None:
        """Drop all calls and end the thread. A later call starts another."""
        self._forget_after_fork()
        pool, self._pool, self._jobs = self._pool, None, {}
        if pool is not None:
            # The garbage collector may call this on the thread itself, which cannot wait for its own end.
            pool.shutdown(wait=threading.get_ident() != self._thread, cancel_futures=True)

    def _set_up_thread(self) -> None:
        self._thread = threading.get_ident()
        torch.get_num_threads()  # the first call on a thread applies torch.set_num_threads to it

    def _forget_after_fork(self) -> None:
        if self._process != os.getpid():
            self._jobs, self._pool, self._process = {}, None, os.getpid()
