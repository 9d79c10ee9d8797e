"""The interface of an update rule, and what a rule is told about the parameters.

A frame array holds tangents by their coordinates in an orthonormal frame (`Manifold.to_frame`), in which the
metric is the dot product. For a plain parameter it is the tensor itself.
"""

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
"""A parameter group's options, by name."""
State = dict[str, Tensor]
"""A rule's state tensors, by the names of their slots."""


class Kind(Enum):
    """How a piece of state relates to the points, which tells the engine how to size and move it.

    Examples:
        >>> from riemtorch.optim.engine import Kind, Slot
        >>> adam_slots = dict(exp_avg=Slot(Kind.TANGENT), exp_avg_sq=Slot(Kind.POINT))
        >>> x = rt.ManifoldParameter(rt.Sphere().random(10, 3))
        >>> state = rt.optim.RiemannianAdam([x]).state[x]
        >>> [tuple(state[name].shape) for name in adam_slots]
        [(10, 3), (10, 1)]
    """

    TANGENT = auto()
    """A tangent at each point, carried along by `retr_transp`."""
    FRAME = auto()
    """A gradient in frame coordinates, projected again at each new point."""
    DIRECTION = auto()
    """A step's direction in frame coordinates. It is projected like `FRAME`, except where `proju` is oblique."""
    POINT = auto()
    """One number for each point, or for each entry on flat space: the shape of `component_inner`."""
    ROW = auto()
    """A tensor of a given shape, of which a sparse step reads only the gradient's rows."""
    TENSOR = auto()
    """A tensor of a given shape, which every step reads whole."""


IN_FRAMES = (Kind.FRAME, Kind.DIRECTION)


class Slot(NamedTuple):
    """The description of one tensor of a rule's state, which the engine allocates for each parameter.

    Args:
        kind: How the tensor is sized, and what happens to it when the point moves.
        shape: Its shape, for the kinds `ROW` and `TENSOR`.
        fill: Its initial value.

    Examples:
        >>> from riemtorch.optim.engine import Kind, Slot
        >>> Slot(Kind.TENSOR, (3, 3)).fill  # a 3×3 matrix for each parameter, which starts as zeros
        0.0
    """

    kind: Kind
    shape: tuple[int, ...] = ()
    fill: float = 0.0


class Layout(NamedTuple):
    """The description of the gradient that a rule will be given, without the first axis that stacks parameters.

    Args:
        shape: The parameter's shape, or that of its frame array if the rule `uses_frames`.
        dtype: The working precision, which is at least float32.
        sparse: Whether a step may bring only some of the rows.
        batch_axes: How many leading axes only index points; None for a plain parameter.
        complex: Whether the last axis holds real and imaginary parts.
        role: The `role` of the `Joint` that the array comes from.
        matrix: The outputs and the real inputs of each matrix in `Geometry.matrices`; None for a vector or a `Joint`.

    Examples:
        >>> optimizer = rt.optim.SOAP([torch.zeros(4, 3, requires_grad=True)])
        >>> slots = optimizer.rule.slots(rt.optim.engine.Layout((4, 3)), optimizer.defaults)
        >>> slots["basis0"].shape, slots["basis1"].shape
        ((4, 4), (3, 3))
    """

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    sparse: bool = False
    batch_axes: int | None = None
    complex: bool = False
    role: Hashable = None
    matrix: tuple[int, int] | None = None


class Joint(NamedTuple):
    """Several parameters that a rule treats as one array, such as a weight and its bias.

    Args:
        positions: The parameters' positions in their group.
        rows: Their frame arrays are laid side by side in a matrix with this many rows, or in a vector if None.
        role: Any value that the rule wants back as `Layout.role`.

    Examples:
        >>> from riemtorch.optim.engine import Layout
        >>> layer = torch.nn.Linear(3, 4)
        >>> optimizer = rt.optim.PSGD(layer.parameters(), affine_pairs=[(layer.weight, layer.bias)])
        >>> optimizer.rule.joints([Layout((4, 3)), Layout((4,))], optimizer.param_groups[0])
        [Joint(positions=(0, 1), rows=4, role=None)]
    """

    positions: tuple[int, ...]
    rows: int | None = None
    role: Hashable = None


class Matrices(Protocol):
    """A view of a weight's arrays as a stack of outputs × inputs matrices, however its manifold stores them.

    A rule gets it from `Geometry.matrices`. Each block of a weight, and each point that is a matrix, is one matrix.
    A complex input takes two columns.

    Examples:
        A rule that sets every singular value of the gradient to 1:

        >>> from riemtorch.optim.engine import Rule, RuleOptimizer
        >>> class PolarRule(Rule):
        ...     name, uses_frames = "Polar", True
        ...     def slots(self, layout, options):
        ...         return {}
        ...     def direction(self, inputs, state, options):
        ...         matrices = inputs.geometry.matrices()
        ...         u, _, vh = torch.linalg.svd(matrices.read(inputs.gradient), full_matrices=False)
        ...         return matrices.write(u @ vh), {}
        >>> class Polar(RuleOptimizer):
        ...     rule = PolarRule()
        >>> weight = torch.zeros(2, 2, requires_grad=True)
        >>> weight.grad = torch.tensor([5.0, 0.1]).diag()
        >>> Polar([weight], lr=1.0).step()
        >>> torch.allclose(weight, -torch.eye(2))
        True
    """

    def read(self, frame: Tensor) -> Tensor:
        """Return the numbers of a frame array, arranged as matrices."""

    def write(self, matrices: Tensor) -> Tensor:
        """Return the frame array that `read` would turn into these matrices."""

    def slopes(self, gradient: Tensor) -> Tensor:
        """Return the matrices whose inner product with a change of the weight is the loss's slope along it.

        `gradient` is a frame array. A change is measured in a tangent's own entries, or in its frame coordinates
        where the metric is unbounded, as in hyperbolic space.
        """

    def nearest_change(self, matrices: Tensor) -> Tensor:
        """Project orthogonally onto the changes that the manifold allows."""

    def frame_of(self, change: Tensor) -> Tensor:
        """Return the frame array of the direction that makes this change."""


class Geometry(Protocol):
    """The operations at the current points that a rule may use. It finds them in `Inputs.geometry`.

    Examples:
        A rule that gives each point a step of the same length:

        >>> from riemtorch.optim.engine import Rule, RuleOptimizer
        >>> class UnitRule(Rule):
        ...     name = "Unit"
        ...     def slots(self, layout, options):
        ...         return {}
        ...     def direction(self, inputs, state, options):
        ...         return inputs.gradient / inputs.geometry.square(inputs.gradient).sqrt(), {}
        >>> class Unit(RuleOptimizer):
        ...     rule = UnitRule()
        >>> x = rt.ManifoldParameter(torch.tensor([1.0, 0.0]), manifold=rt.Sphere())
        >>> x.grad = torch.tensor([0.0, -100.0])
        >>> Unit([x], lr=0.75).step()
        >>> [round(entry, 3) for entry in x.tolist()]
        [0.8, 0.6]
    """

    flat: bool
    """Whether `project` is known to change nothing."""

    def square(self, tangent: Tensor) -> Tensor:
        """Return the tangent's squared length at each point, shaped like a `POINT` slot."""

    def project(self, frame: Tensor) -> Tensor:
        """Remove from a frame array the directions in which no point can move."""

    def project_direction(self, frame: Tensor) -> Tensor:
        """Project as `project` does, but so that a step along the array stays the same."""

    def without_idle_rows(self, direction: Tensor, history: Tensor) -> Tensor:
        """Zero a direction in the rows, or a table's points, in which the frame array `history` is zero.

        A rule that mixes rows passes its momentum, so that a row that never had a gradient stays put.
        """

    def norms(self, frame: Tensor) -> Tensor:
        """Return a vector with the Frobenius norm of each parameter's part of a frame array."""

    def scale(self, frame: Tensor, factors: Tensor) -> Tensor:
        """Multiply each parameter's part of a frame array by its entry of the vector `factors`."""

    def radii(self) -> Tensor:
        """Return a vector with each parameter's distance from the origin, or its ambient norm if there is none."""

    def outward(self) -> Tensor:
        """Return the frame array that decoupled weight decay moves against: x itself on flat space."""

    def lift(self, frame: Tensor) -> list[Tensor]:
        """Return the first-order change of each joined parameter's entries along a frame array."""

    def lower(self, arrays: list[Tensor]) -> Tensor:
        """Apply the transpose of `lift`, which turns Euclidean gradients into a frame array."""

    def matrices(self) -> Matrices:
        """Return the view of the parameters as matrices. The layout must have a `matrix`."""


@dataclass(frozen=True, slots=True)
class Inputs:
    """What `Rule.direction` is given besides the state and the options.

    Every tensor here and in the state has a first axis that stacks unrelated parameters.

    Args:
        gradient: The Riemannian gradient, in frame coordinates if the rule `uses_frames`.
        clock: The step count and the learning rate. A compiled step would not see `options["lr"]` change.
        layout: The description of one parameter's gradient.
        geometry: Operations at the current points.
        randomness: Random numbers that follow from the option `seed`, the step and the parameter's position.
        curvature: A random frame array v and the Riemannian Hessian's product with it, if `wants_curvature`.
        observed: What the optimizer's `observe` returned for this step.
        services: Runs functions in the background, and reports problems once the step is complete.

    Examples:
        >>> from riemtorch.optim.engine import Rule, RuleOptimizer
        >>> class ShowRule(Rule):
        ...     name = "Show"
        ...     def slots(self, layout, options):
        ...         return {}
        ...     def direction(self, inputs, state, options):
        ...         print(inputs.gradient.shape, inputs.layout.shape, inputs.clock.lr)
        ...         return None, {}
        >>> class Show(RuleOptimizer):
        ...     rule = ShowRule()
        >>> a, b = torch.zeros(3, requires_grad=True), torch.zeros(3, requires_grad=True)
        >>> (a + b).sum().backward()
        >>> Show([a, b], lr=0.1).step()
        torch.Size([2, 3]) (3,) 0.1
    """

    gradient: Tensor
    clock: Clock
    layout: Layout
    geometry: Geometry
    randomness: Randomness
    curvature: tuple[Tensor, Tensor] | None
    observed: State
    services: Services


class Rule(ABC):
    """The base class of an update rule: a function from a gradient and state to a direction and new state.

    The engine then moves the point along -lr times the direction. It also applies the options that
    `RuleOptimizer` lists, so a rule declares only its own.

    Examples:
        >>> from riemtorch.optim.engine import POSITIVE, Kind, Rule, RuleOptimizer, Slot
        >>> class AdagradRule(Rule):
        ...     name, checks = "Adagrad", {"eps": POSITIVE}
        ...     def slots(self, layout, options):
        ...         return {"sum": Slot(Kind.POINT)}
        ...     def direction(self, inputs, state, options):
        ...         total = state["sum"] + inputs.geometry.square(inputs.gradient)
        ...         return inputs.gradient / (total.sqrt() + options["eps"]), {"sum": total}
        >>> class Adagrad(RuleOptimizer):
        ...     rule = AdagradRule()
        >>> x = torch.zeros(2, requires_grad=True)
        >>> x.grad = torch.tensor([4.0, -0.25])
        >>> Adagrad([x], lr=0.5, eps=1e-10).step()
        >>> x.tolist()
        [-0.5, 0.5]
    """

    name: ClassVar[str]
    """Identifies the rule in checkpoints, so it never changes."""
    format_version: ClassVar[int] = 1
    """The version of its checkpoints' format. A checkpoint with a later version is refused."""
    checks: ClassVar[dict[str, Check]] = {}
    """The rule's own options, each with the values that it takes. `options` holds these and the engine's."""
    structural_options: ClassVar[tuple[str, ...]] = ()
    """Options that describe the model, so that a checkpoint must agree with them and cannot set them."""
    uses_frames: ClassVar[bool] = False
    """True if it works on whole tensors in frame coordinates, False if on one point's tangents at a time."""
    entrywise: ClassVar[bool] = False
    """Whether it ignores the shape of a plain parameter, so that those of any shapes can be laid end to end."""
    writes_curved_state: ClassVar[bool] = True
    """Whether it may change state in place on a curved manifold. The engine then keeps a copy for skipped points."""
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
        """Return the state that the rule needs. Raise ValueError, with the remedy, if it cannot serve this layout."""

    @abstractmethod
    def direction(self, inputs: Inputs, state: State, options: Options) -> tuple[Tensor | None, State]:
        """Return the direction, or None to stay put, and the slots that changed. Only those may change in place."""

    def check_combination(self, options: Options) -> None:
        """Raise ValueError if options that are each valid contradict each other."""
        return None

    def unused_options(self, options: Options) -> dict[str, str]:
        """Return an error message for each option that was set although the others leave it no effect."""
        return {}

    def joints(self, layouts: Sequence[Layout], options: Options) -> list[Joint]:
        """Return the sets of a group's parameters that are to be treated as one array."""
        return []

    def gradient_scale(self, options: Options) -> float:
        """Return the factor on the loss's gradient, which applies before coupled weight decay is added."""
        return 1.0

    def needs_closure(self, options: Options) -> bool:
        """Return whether a step without a closure is refused. Only then is `wants_curvature` called."""
        return False

    def wants_curvature(self, step: int, options: Options) -> bool:
        """Return whether to measure a Hessian-vector product at this step of the group."""
        return False

    def row_rule(self, step: int, fresh: bool, options: Options) -> RowRule:
        """Return the same update as coefficients for the fused kernels. It is called only if `has_row_rule`."""
        raise NotImplementedError
