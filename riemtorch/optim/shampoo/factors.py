"""Shampoo's statistics and their inverse roots: when each is computed, and what a failure does.

The slots of batch b and axis i end in `{b}_{i}`. Dense ones have shape (blocks, n, n). A diagonal
one has shape (n, blocks), so that its first axis can follow the rows of a sparse gradient.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from riemtorch.devices import upload
from riemtorch.linalg.modes import fibres, gram, multiply
from riemtorch.linalg.roots import inverse_root, is_finite
from riemtorch.optim.engine import Call, Inputs, Kind, Layout, Options, Slot, State
from riemtorch.optim.shampoo.partition import Partition

FAILURES = "failures"


def factor_slots(parts: Partition, layout: Layout, options: Options) -> dict[str, Slot]:
    slots = {FAILURES: Slot(Kind.TENSOR)}
    for index, batch in enumerate(parts.batches):
        for axis, run in enumerate(batch.runs):
            if parts.axes[axis].dense:
                names = ["statistics", "root", *(["submitted"] if options["async_delay"] else [])]
                slot = Slot(Kind.TENSOR, (batch.blocks, run.size, run.size))
            else:
                names = ["statistics"]
                slot = Slot(
                    Kind.ROW if layout.sparse and axis == 0 else Kind.TENSOR, (run.size, batch.blocks)
                )
            slots |= {f"{name}{index}_{axis}": slot for name in names}
    return slots


class FactorUpdate:
    """One step's work on the factors of a stack. `changed` collects the new state."""

    def __init__(self, parts: Partition, inputs: Inputs, state: State, options: Options) -> None:
        self.parts, self.inputs, self.state, self.options = parts, inputs, dict(state), options
        self.changed: State = {}
        self.blocks = [batch.read(parts.merged(inputs.gradient)) for batch in parts.batches]
        self.degree = 2 * len(parts.axes) / options["exponent_multiplier"]
        settings = options["matrix_eps"], options["root_method"], bool(options["roots_in_float64"])
        self.root = Call(inverse_root, (self.degree, *settings))

    def accumulate(self) -> None:
        beta, stack = self.options["statistics_beta"], len(self.inputs.gradient)
        due = self.inputs.clock.fresh() or self._every(self.options["statistics_frequency"], 0)
        for index, blocks in enumerate(self.blocks):
            for axis, (_, dense) in enumerate(self.parts.axes):
                if dense and not due:
                    continue
                name = f"statistics{index}_{axis}"
                if dense:
                    new = gram(blocks, axis).unflatten(0, (stack, -1))
                else:  # at every step: it is cheap, and a row must not be divided by statistics that lack it
                    new = fibres(blocks, axis).square().sum(1).unflatten(0, (stack, -1)).mT
                self._set(name, new + self.state[name] if beta == 1 else new.lerp(self.state[name], beta))

    def refresh_roots(self) -> None:
        """Install new inverse roots if they are due, and with `async_delay` start computing the next ones."""
        delay, frequency = self.options["async_delay"], self.options["precondition_frequency"]
        start = self.options["start_preconditioning_step"]
        if self._every(frequency, start + delay):
            self.inputs.clock.stay_eager()
            self._install(
                {key: self._finished(key) if delay else self._computed(key) for key in self._dense()}
            )
        if delay and self._every(frequency, start):
            self.inputs.clock.stay_eager()
            for key in self._dense():
                self._set(f"submitted{key}", self._unbiased(key))
                self.inputs.services.start(key, self.root, self.state[f"submitted{key}"])

    def precondition(self) -> Tensor:
        """Return the gradient times the roots. It is zero for a block that has no roots yet."""
        results = []
        for index, blocks in enumerate(self.blocks):
            for axis, (_, dense) in enumerate(self.parts.axes):
                key = f"{index}_{axis}"
                if dense:
                    root = self.state[f"root{key}"]
                else:
                    root = (self._unbiased(key).mT + self.options["matrix_eps"]) ** (-1 / self.degree)
                blocks = multiply(root.flatten(0, 1), blocks, axis)
            results.append(self._bounded(blocks) if self.options["exponent_multiplier"] == 1 else blocks)
        return self.parts.assemble(results, self.inputs.gradient)

    def _bounded(self, blocks: Tensor) -> Tensor:
        """Cut each preconditioned block U to the largest norm that fresh roots could give.

        If Sᵢ ≥ gramᵢ(G)/c, Hölder's inequality gives |U|² ≤ c times the geometric mean of the grams' ranks.
        """
        sizes, beta = blocks.shape[1:], self.options["statistics_beta"]
        ranks = [
            min(size, sizes.numel() // size) if axis.dense else size
            for size, axis in zip(sizes, self.parts.axes, strict=True)
        ]
        share = 1 if beta == 1 else self.inputs.clock.correction(beta) / (1 - beta)
        limit = (share * math.prod(ranks) ** (1 / len(ranks))) ** 0.5
        norms = torch.linalg.vector_norm(blocks, dim=tuple(range(1, blocks.ndim)), keepdim=True)
        return blocks * (limit / norms).clamp_max(1)

    def _every(self, frequency: int, after: int) -> bool:
        return self.inputs.clock.when(lambda step: step > after and (step - after - 1) % frequency == 0)

    def _dense(self) -> Iterator[str]:
        for index in range(len(self.blocks)):
            yield from (f"{index}_{axis}" for axis, (_, dense) in enumerate(self.parts.axes) if dense)

    def _set(self, name: str, value: Tensor) -> None:
        self.state[name] = self.changed[name] = value

    def _unbiased(self, key: str) -> Tensor:
        beta, statistics = self.options["statistics_beta"], self.state[f"statistics{key}"]
        frequency = self.options["statistics_frequency"] if f"root{key}" in self.state else 1
        return (
            statistics
            if beta == 1
            else statistics / self.inputs.clock.number(lambda step: 1 - beta ** ((step - 1) // frequency + 1))
        )

    def _computed(self, key: str) -> Tensor:
        return self.root.function(self._unbiased(key), *self.root.settings)

    def _finished(self, key: str) -> Tensor:
        submitted, old = self.state[f"submitted{key}"], self.state[f"root{key}"]
        results = self.inputs.services.finish(key, self.root, submitted)
        roots = torch.stack(
            [
                last if new is None else upload(new, old.device).to(old.dtype)
                for new, last in zip(results, old, strict=True)
            ]
        )
        # They are zero if nothing was submitted, as when that step's sparse gradient was empty.
        self._set(f"submitted{key}", torch.zeros_like(submitted))
        return torch.where((submitted != 0).any((-2, -1), keepdim=True), roots, old)

    def _install(self, roots: State) -> None:
        all_found = torch.ones_like(self.state[FAILURES], dtype=torch.bool)
        for key, root in roots.items():
            found = is_finite(root)
            all_found &= found.all(1)
            self._set(f"root{key}", torch.where(found[..., None, None], root, self.state[f"root{key}"]))
        self._set(FAILURES, (self.state[FAILURES] + 1).masked_fill(all_found, 0))
        for index, failures in enumerate(self.state[FAILURES].tolist()):
            if failures:
                self.inputs.services.report(
                    index,
                    RuntimeError if failures > self.options["max_root_failures"] else RuntimeWarning,
                    f"an inverse root failed in float64 too (failure {failures:.0f} in a row), so the step "
                    "was taken with the last good one. Look for gradients that are huge or not finite",
                )
