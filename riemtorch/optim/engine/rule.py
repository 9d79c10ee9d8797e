"""What an update rule is, and all that it may know of the parameters."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from riemtorch.kernels.rule import RowRule
from riemtorch.optim.engine.options import Check
from riemtorch.optim.engine.step.clock import Clock
from riemtorch.optim.engine.step.context import Services
from riemtorch.optim.engine.step.randomness import Randomness

Options = Mapping[str, Any]
State = dict[str, Tensor]


class Kind(Enum):
    """How a piece of state relates to the points, which tells the engine how to size and move it."""

    TANGENT = auto()
    """A tangent at each point, carried along by `retr_transp`."""
    FRAME = auto()
    """A gradient in frame coordinates, projected again at each new point."""
    DIRECTION = auto()
    """The same for a direction. The two projections differ only where `proju` is oblique."""
    POINT = auto()
    """One number for each point, or for each entry on flat space: the shape of `component_inner`."""
    ROW = auto()
    """Of a given shape, whose first axis follows the rows that a sparse gradient selects."""
    TENSOR = auto()
    """Of a given shape, and read whole."""


IN_FRAMES = (Kind.FRAME, Kind.DIRECTION)


class Slot(NamedTuple):
    kind: Kind
    shape: tuple[int, ...] = ()
    fill: float = 0.0


class Layout(NamedTuple):
    """The array that a rule will be given, without its stacking axis."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    sparse: bool = False
    """Whether a step may bring only some of the rows."""
    batch_axes: int | None = None
    """How many leading axes only index points. Of a plain parameter that is not known."""
    complex: bool = False
    """Whether the last axis holds real and imaginary parts."""
    role: Hashable = None
    """What the rule said of it in a `Joint`."""
    matrix: tuple[int, int] | None = None
    """The outputs and the real inputs of each matrix in `Geometry.matrices`. None for a vector or a `Joint`."""


class Joint(NamedTuple):
    """Parameters that a rule sees as one array, by their positions in the group.

    Their frames are laid side by side in a matrix with this many rows, or in a vector if None.
    """

    positions: tuple[int, ...]
    rows: int | None = None
    role: Hashable = None


class Matrices(Protocol):
    """A weight's arrays as a stack of outputs × inputs matrices, whichever way its manifold holds them.

    Each block, and each point that is a matrix, is one matrix. A complex input takes two columns.
    """

    def read(self, frame: Tensor) -> Tensor:
        """The numbers of a frame array, arranged as matrices."""

    def write(self, matrices: Tensor) -> Tensor:
        """The inverse of `read`."""

    def slopes(self, gradient: Tensor) -> Tensor:
        """From a gradient's frame array, the matrices whose inner product with a change is the slope along it.

        A change is a tangent's own entries, or its frame's where the metric is unbounded, as in hyperbolic space.
        """

    def nearest_change(self, matrices: Tensor) -> Tensor:
        """Project orthogonally onto the changes that the manifold allows."""

    def frame_of(self, change: Tensor) -> Tensor:
        """The frame array of the direction that makes this change."""


class Geometry(Protocol):
    """The points of a step, as far as a rule may ask about them."""

    flat: bool
    """Whether `project` is known to change nothing."""

    def square(self, tangent: Tensor) -> Tensor:
        """The squared length at each point, shaped like a `POINT` slot."""

    def project(self, frame: Tensor) -> Tensor:
        """Remove from a frame array the directions in which no point can move."""

    def project_direction(self, frame: Tensor) -> Tensor:
        """The same, for an array that is to be stepped along: the step stays what it was."""

    def without_idle_rows(self, direction: Tensor, history: Tensor) -> Tensor:
        """Zero a direction in the rows, or a table's points, in which the frame array `history` is zero.

        A rule that mixes rows passes its momentum, so that a row that never had a gradient stays put.
        """

    def norms(self, frame: Tensor) -> Tensor:
        """The Frobenius norm of each parameter's share: a vector, as are `radii` and the factors of `scale`."""

    def scale(self, frame: Tensor, factors: Tensor) -> Tensor:
        """Multiply each parameter's share by its factor."""

    def radii(self) -> Tensor:
        """Each parameter's distance from the origin, or its ambient norm where there is no origin."""

    def outward(self) -> Tensor:
        """The frame array that decoupled weight decay moves against: x itself on flat space."""

    def lift(self, frame: Tensor) -> list[Tensor]:
        """The change in each of the joined parameters along a frame array, to first order."""

    def lower(self, arrays: list[Tensor]) -> Tensor:
        """The transpose of `lift`."""

    def matrices(self) -> Matrices:
        """The parameters as matrices, if the layout has a `matrix`."""


@dataclass(frozen=True, slots=True)
class Inputs:
    """Every tensor here and in the state has a first axis that stacks unrelated parameters."""

    gradient: Tensor
    """The Riemannian gradient, in frame coordinates if the rule `uses_frames`."""
    clock: Clock
    """The step count and the learning rate. A compiled step would not see `options["lr"]` change."""
    layout: Layout
    geometry: Geometry
    randomness: Randomness
    """Decided by the option `seed`, the step and the parameter's position."""
    curvature: tuple[Tensor, Tensor] | None
    """A random frame array v and the Riemannian Hessian's product with it, if `wants_curvature`."""
    observed: State
    """What the optimizer's `observe` gave for this step."""
    services: Services


class Rule(ABC):
    """A function from a gradient and state to a direction and new state.

    The engine then moves the point along -lr times the direction. It also owns the options `lr`,
    `weight_decay`, `decoupled_weight_decay`, `maximize`, `stabilize`, `fused`, `compile`, `capturable`
    and `nonfinite`.
    """

    name: ClassVar[str]
    """Identifies the rule in checkpoints, so it never changes."""
    format_version: ClassVar[int] = 1
    """Of its checkpoints. One that is stamped with a later version is refused."""
    checks: ClassVar[dict[str, Check]] = {}
    """The rule's own options, each with the values that it takes. `options` holds these and the engine's."""
    structural_options: ClassVar[tuple[str, ...]] = ()
    """Options that describe the model, so that a checkpoint must agree with them and cannot set them."""
    uses_frames: ClassVar[bool] = False
    """Whether it works on whole tensors in frame coordinates, or on one point's tangents at a time."""
    entrywise: ClassVar[bool] = False
    """Whether it ignores the shape of a plain parameter, so that those of any shapes can be laid end to end."""
    writes_curved_state: ClassVar[bool] = True
    """Whether it may change state in place unless `geometry.flat`. The engine then keeps a copy for skipped points."""
    applies_decay: ClassVar[bool] = False
    """Whether its direction includes decoupled weight decay, which the engine then leaves out."""
    stack_size: ClassVar[int] = 2**20
    """The most entries of parameters and state that a CPU stacks. Past the cache, copying costs more than it saves."""
    capturable: ClassVar[bool] = False
    """Whether it needs the step count only through `Clock.correction`, and reads nothing back from the device."""
    divisible: ClassVar[bool] = False
    """Whether its optimizer takes `distributed`."""
    has_row_rule: ClassVar[bool] = False
    """Whether it defines `row_rule`, and so runs in the fused kernels."""
    differentiates_closure: ClassVar[bool] = False
    """Whether a closure may return the loss without calling `backward`. `wants_curvature` needs this."""

    @abstractmethod
    def slots(self, layout: Layout, options: Options) -> dict[str, Slot]:
        """The state that it needs. Raises ValueError, with the remedy, if it cannot serve this layout."""

    @abstractmethod
    def direction(self, inputs: Inputs, state: State, options: Options) -> tuple[Tensor | None, State]:
        """The direction, or None to stay put, and the slots that changed. Only those may change in place."""

    def check_combination(self, options: Options) -> None:
        """Raise ValueError if options that are each valid contradict each other."""
        return None

    def unused_options(self, options: Options) -> dict[str, str]:
        """Options that were set although the others leave them no effect, each with the complaint."""
        return {}

    def joints(self, layouts: Sequence[Layout], options: Options) -> list[Joint]:
        """Which of a group's parameters are to be treated as one."""
        return []

    def gradient_scale(self, options: Options) -> float:
        """What the loss's gradient is multiplied by, before coupled weight decay is added."""
        return 1.0

    def needs_closure(self, options: Options) -> bool:
        """Whether a step without a closure is refused. Only then is `wants_curvature` asked."""
        return False

    def wants_curvature(self, step: int, options: Options) -> bool:
        """Whether to measure a Hessian-vector product at this step of the group."""
        return False

    def row_rule(self, step: int, fresh: bool, options: Options) -> RowRule:
        """If it `has_row_rule`: the same update in the form that the fused kernels run."""
        raise NotImplementedError
