"""Check that a manifold obeys the laws that optimizers rely on."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from riemtorch.manifolds.base import Manifold
from riemtorch.tensors.protocol import require_manifold

_BATCH = 3
_SLOPE_SLACK = 0.25


class BrokenLaw(AssertionError):
    """The error that `check_manifold` raises for the first law that fails.

    Args:
        manifold: The manifold, or its description.
        law: The name of the law, which is kept as the attribute `law`.
        detail: What was found.

    Examples:
        >>> class TooFar(rt.Sphere):
        ...     def retr(self, x, u):
        ...         return super().retr(x, 2 * u)
        >>> try:
        ...     rt.check_manifold(TooFar(), 3)
        ... except rt.manifolds.BrokenLaw as error:
        ...     print(error.law)
        the retraction has its stated order
    """

    def __init__(self, manifold: Manifold | str, law: str, detail: str) -> None:
        super().__init__(str(manifold), law, detail)
        self.law = law

    def __str__(self) -> str:
        return '{} breaks the law "{}": {}'.format(*self.args)


def check_manifold(
    manifold: Manifold,
    shape: int | Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    seed: int = 0,
    **random_options: Any,
) -> None:
    """Test a manifold at random points against the laws that optimizers rely on. Raise `BrokenLaw` if one fails.

    The laws of optional methods are tested if the manifold defines those.

    Args:
        manifold: The manifold to test.
        shape: The shape of a point, which may follow batch axes.
        dtype: The dtype to test in. None means float64 and complex128, as far as the manifold allows each.
        device: The device to test on. None means the manifold's, or else the CPU.
        seed: The seed of the random points. torch's global generator is restored afterwards.
        **random_options: Passed to `manifold.random`, such as a small `std` if its usual points lose too many
            digits.

    Examples:
        >>> rt.check_manifold(rt.Sphere(), 3)  # no error, so every law holds
    """
    require_manifold(manifold)
    allowed = {torch.float64: manifold.allows_real, torch.complex128: manifold.allows_complex}
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    if 0 in shape:
        raise ValueError(f"shape {shape} holds no points to check")
    device = torch.device(device or manifold.device or "cpu")
    if dtype is None and manifold.dtype is not None:
        manifold = copy.deepcopy(manifold).double()
    for kind in [dtype] if dtype else [kind for kind in allowed if allowed[kind]]:
        manifold.assert_check_point(torch.empty(shape, dtype=kind, device="meta"))
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad():
            # `torch.manual_seed` would also seed the devices whose generators are not restored.
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                with torch.cuda.device(device):
                    torch.cuda.manual_seed(seed)
            x = manifold.random(_BATCH, *shape, dtype=kind, device=device, **random_options)
            _test_laws(_Sample(manifold, x.detach()))


def _test_laws(sample: "_Sample") -> None:
    for law, test in _LAWS.items():
        try:
            detail = next((detail for detail in test(sample) if detail), None)
        except Exception as error:
            raise BrokenLaw(sample.manifold, "every operation runs", f"one raised {error!r}") from error
        if detail:
            raise BrokenLaw(sample.manifold, law, detail)


class _Sample:
    """Points x, ambient arrays a and b, and tangents u and v. Reading one gives a copy."""

    def __init__(self, manifold: Manifold, x: Tensor) -> None:
        self.manifold, self.eps = manifold, torch.finfo(x.dtype).eps
        self._drawn = {"x": x, "a": torch.randn_like(x), "b": torch.randn_like(x)}

    def __getattr__(self, name: str) -> Tensor:
        if name not in self._drawn:
            tangent = self.manifold.proju(self.x, {"u": self.a, "v": self.b}[name])
            ndim, square = self.manifold.ndim, self.manifold.inner(self.x, tangent, tangent)
            length = square.clamp_min(0).sqrt().reshape(*tangent.shape[: tangent.ndim - ndim], *[1] * ndim)
            unit = tangent / length.masked_fill(length <= self.eps**0.5, math.inf)
            self._drawn[name] = unit / max(1, self._bending(unit))
        return self._drawn[name].clone()

    def _bending(self, u: Tensor) -> float:
        """Return how sharply paths along u curve. Tangents are cut to its inverse, so that geodesics reach."""
        t, move = self.eps**0.25, self.manifold.expmap
        try:
            ahead, behind = move(self.x, t * u), move(self.x, -t * u)
        except NotImplementedError:
            ahead, behind = self.manifold.retr(self.x, t * u), self.manifold.retr(self.x, -t * u)
        return float(
            ((ahead + behind - 2 * self.x).norm() / (t * (ahead - behind).norm() / 2)).nan_to_num(0, 0)
        )

    def differ(
        self, what: str, found: Tensor, expected: Tensor, tolerance: float | None = None
    ) -> str | None:
        if found.shape != expected.shape:
            return f"{what} has shape {tuple(found.shape)}, not {tuple(expected.shape)}"
        error = float((found - expected).abs().max() / expected.abs().max().clamp_min(1))
        return None if error <= (tolerance or self.eps**0.55) else f"{what} is off by {error:.2g}"

    def outside(self, what: str, x: Tensor, u: Tensor | None = None) -> str | None:
        verdict: Any = (
            self.manifold.check_point_on_manifold(x, explain=True)
            if u is None
            else self.manifold.check_vector_on_tangent(x, u, ok_point=True, explain=True)
        )
        return None if verdict[0] else f"for {what}, {verdict[1]}"

    def pairing(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the ambient inner product at each point. Frames too have the points' batch axes."""
        batch = self._drawn["x"].shape[: self._drawn["x"].ndim - self.manifold.ndim]
        return (a.conj() * b).real.reshape(*batch, -1).sum(-1)

    def defines(self, name: str) -> bool:
        try:
            getattr(self.manifold, name)(self.x, 0 * self.u if name == "expmap" else self.x)
        except NotImplementedError:
            return False
        return True

    def calls(self) -> dict[str, tuple[Tensor, ...]]:
        """Return arguments for each operation, by its name."""
        x, a, u, v = self.x, self.a, self.u / 4, self.v
        y = self.manifold.retr(self.x, self.u / 4)
        calls = {"projx": (x + a / 8,), "proju": (x, a), "egrad2rgrad": (x, a), "inner": (x, u, v)}
        calls |= {"component_inner": (x, u, v), "retr": (x, u), "transp": (x, y, v), "retr_transp": (x, u, v)}
        calls |= {"to_frame": (x, u), "from_frame": (x, self.manifold.to_frame(self.x, self.v))}
        optional = {"expmap": (x, u), "logmap": (x, y)}
        calls |= {name: arguments for name, arguments in optional.items() if self.defines(name)}
        return calls | {"dist": (x, y)} if "logmap" in calls else calls

    def result(self, name: str, arguments: Sequence[Tensor]) -> Tensor:
        result = getattr(self.manifold, name)(*arguments)
        return torch.stack(result, -1) if isinstance(result, tuple) else result


Findings = Iterator[str | None]


def _inputs_unchanged(s: _Sample) -> Findings:
    for name, arguments in s.calls().items():
        copies = [argument.clone() for argument in arguments]
        s.result(name, copies)
        if not all(a.allclose(b, 0, 0, equal_nan=True) for a, b in zip(copies, arguments, strict=True)):
            yield f"{name} changed an argument"


def _batching(s: _Sample) -> Findings:
    for name, arguments in s.calls().items():
        looped = torch.stack([s.result(name, [argument[i] for argument in arguments]) for i in range(_BATCH)])
        yield s.differ(
            f"{name} of a batch, against a loop,", s.result(name, arguments).nan_to_num(), looped.nan_to_num()
        )


def _point_projection(s: _Sample) -> Findings:
    yield s.outside("random", s.x)
    y = s.manifold.projx(s.x + s.a / 8)
    yield s.differ("projx(projx(x))", s.manifold.projx(y), y)
    yield s.outside("projx", y)


def _tangent_projection(s: _Sample) -> Findings:
    proju = s.manifold.proju
    tangent = proju(s.x, s.a)
    yield s.differ("proju(x, proju(x, u))", proju(s.x, tangent), tangent)
    yield s.differ(
        "proju(x, u - 2v), by linearity,", proju(s.x, s.a - 2 * s.b), tangent - 2 * proju(s.x, s.b)
    )
    yield s.outside("proju", s.x, tangent)


def _metric(s: _Sample) -> Findings:
    inner, x, u, v = s.manifold.inner, s.x, s.manifold.proju(s.x, s.a), s.v
    square = inner(x, u, u)
    yield (
        None
        if square.shape == s.pairing(u, u).shape
        else f"inner has shape {tuple(square.shape)}, not the batch's"
    )
    yield None if ((square > 0) | (s.pairing(u, u) < s.eps)).all() else "inner(x, u, u) is not positive"
    yield s.differ("inner(x, u)", inner(x, u), square)
    yield s.differ("inner(x, v, u), by symmetry,", inner(x, v, u), inner(x, u, v))
    yield s.differ("inner(x, u, u - 2v), by linearity,", inner(x, u, u - 2 * v), square - 2 * inner(x, u, v))
    kept = square.reshape((*square.shape, *[1] * s.manifold.ndim))
    yield s.differ("inner with keepdim", inner(x, u, u, keepdim=True), kept)
    yield s.differ("the square of norm", s.manifold.norm(x, u) ** 2, square)
    components = s.manifold.component_inner(x, u).expand_as(u)
    within = (components >= 0) & (components <= kept * (1 + s.eps**0.5))
    yield None if within.all() else "component_inner(x, u) is not between 0 and inner(x, u)"


def _gradient(s: _Sample) -> Findings:
    manifold, rgrad = s.manifold, s.manifold.egrad2rgrad(s.x, s.b)
    yield s.outside("egrad2rgrad", s.x, rgrad)
    for u in (s.u, s.v):
        slope = s.pairing(s.b, manifold._velocity(s.x, u))
        yield s.differ("inner(x, rgrad, u), against egrad·u,", manifold.inner(s.x, rgrad, u), slope)


def _order_problem(s: _Sample, name: str, order: float) -> str | None:
    """Compare with the geodesic's Taylor polynomial, whose error must shrink as t^(order + 1)."""
    x, u, order = s.x, s.u, min(order, 2)
    velocity, acceleration = s.manifold._velocity(x, u), s.manifold.acc(x, u) if order == 2 else 0
    errors = []
    for t in (2.0**-k for k in range(2, 24)):
        miss = getattr(s.manifold, name)(x, t * u) - x - t * velocity - t**2 / 2 * acceleration
        errors.append(float(miss.abs().max() / x.abs().max().clamp_min(1)))
        if errors[-1] < 2000 * s.eps:  # rounding error would take over
            break
    if len(errors) < 2:
        return None
    slope = math.log2(errors[-2] / max(errors[-1], s.eps))
    if slope >= order + 1 - _SLOPE_SLACK:
        return None
    return (
        f"the Taylor remainder of {name} shrinks as t^{slope:.2f}, and order {order:g} needs t^{order + 1:g}"
    )


def _retraction(s: _Sample) -> Findings:
    manifold = s.manifold
    yield s.differ("retr(x, 0)", manifold.retr(s.x, 0 * s.u), s.x)
    yield s.outside("retr", manifold.retr(s.x, s.u / 2))
    yield _order_problem(s, "retr", manifold.retraction_order)
    if manifold.retraction_order == math.inf:
        yield s.differ("retr, against expmap,", manifold.retr(s.x, s.u / 2), manifold.expmap(s.x, s.u / 2))


def _transport(s: _Sample) -> Findings:
    manifold = s.manifold
    y, carried = manifold.retr_transp(s.x, s.u / 2, s.v)
    yield s.differ("the point of retr_transp, against retr,", y, manifold.retr(s.x, s.u / 2))
    yield s.outside("retr_transp", y, carried)
    yield s.outside("transp", y, manifold.transp(s.x, y, s.v))
    yield s.differ("transp(x, x, v)", manifold.transp(s.x, s.x, s.v), s.v)


def _frames(s: _Sample) -> Findings:
    manifold, x, u = s.manifold, s.x, s.u
    frame, gradient = manifold.to_frame(x, u), manifold._egrad2frame(x, s.b)
    z = torch.randn_like(frame)
    lifted = manifold.from_frame(x, z)
    yield s.outside("from_frame", x, lifted)
    yield s.differ("from_frame(to_frame(u))", manifold.from_frame(x, frame), u)
    if manifold._has_frame:
        yield s.differ(
            "the frames' product", s.pairing(frame, manifold.to_frame(x, s.v)), manifold.inner(x, u, s.v)
        )
        yield s.differ(
            "from_frame, as the adjoint of to_frame,", manifold.inner(x, lifted, u), s.pairing(z, frame)
        )
        yield s.differ("_project_frame", manifold._project_frame(x, z), manifold.to_frame(x, lifted))
    yield s.differ("_egrad2frame", s.pairing(gradient, z), s.pairing(s.b, manifold._velocity(x, lifted)))


def _geodesics(s: _Sample) -> Findings:
    t = s.eps ** (1 / 3)
    near, loosely = s.manifold.retr(s.x, t * s.u), t**0.5
    if s.defines("logmap"):
        yield s.differ("logmap(x, retr(x, t·u))/t", s.manifold.logmap(s.x, near) / t, s.u, loosely)
    if s.defines("dist"):
        yield s.differ(
            "dist(x, retr(x, t·u))/t", s.manifold.dist(s.x, near) / t, s.manifold.norm(s.x, s.u), loosely
        )
    if not s.defines("expmap"):
        return
    manifold, x, u = s.manifold, s.x, s.u / 4
    y = manifold.expmap(x, u)
    yield s.outside("expmap", y)
    yield _order_problem(s, "expmap", 2)
    if s.defines("logmap"):
        yield s.differ("logmap(x, expmap(x, u))", manifold.logmap(x, y), u)
        yield s.differ("dist(x, expmap(x, u))", manifold.dist(x, y), manifold.norm(x, u))


_LAWS: dict[str, Callable[[_Sample], Findings]] = {
    "inputs are left unchanged": _inputs_unchanged,
    "projx is idempotent": _point_projection,
    "proju is a linear projector": _tangent_projection,
    "inner is an inner product": _metric,
    "batching agrees with a loop": _batching,
    "rgrad is dual to egrad": _gradient,
    "the retraction has its stated order": _retraction,
    "transport lands in the tangent space": _transport,
    "frames are isometries": _frames,
    "expmap and logmap follow geodesics": _geodesics,
}
