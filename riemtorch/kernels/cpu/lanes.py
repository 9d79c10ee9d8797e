"""SIMD registers as a numba type.

Rows are short and of any length. Left to the compiler, most of their time goes to the scalar
remainders of loops and to one square root at a time.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

CPU_FEATURES = (
    binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
)
REGISTER_BYTES = 64 if "+avx512f" in CPU_FEATURES else 32 if "+avx" in CPU_FEATURES else 16
_INT32 = ir.IntType(32)


class Lanes(types.Type):
    """A short vector with +, -, *, /, `min`, `max` and `math.sqrt`. Numbers are broadcast."""

    def __init__(self, real: Any, count: int = 0) -> None:
        self.real, self.count = real, count or REGISTER_BYTES * 8 // real.bitwidth
        self.suffix = f"v{self.count}f{real.bitwidth}"
        super().__init__(f"lanes[{self.suffix}]")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(
            manager, lanes, ir.VectorType(manager.lookup(lanes.real).get_value_type(), lanes.count)
        )


def _shuffle(builder: Any, a: Any, b: Any, order: Any) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(_INT32, len(order))(list(order)))


def _broadcast(builder: Any, value: Any, count: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, count)(ir.Undefined), value, _INT32(0))
    return _shuffle(builder, first, first, [0] * count)


def _operands(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    lanes = signature.return_type
    return [
        value
        if kind == lanes
        else _broadcast(builder, context.cast(builder, value, kind, lanes.real), lanes.count)
        for value, kind in zip(arguments, signature.args, strict=True)
    ]


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _define_binary(function: Any, emit: Callable[[Any, Any, Any], Any]) -> None:
    type_callable(function)(
        lambda _: lambda a, b: a if isinstance(a, Lanes) else b if isinstance(b, Lanes) else None
    )
    for kinds in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        lower_builtin(function, *kinds)(
            lambda context, builder, *rest: emit(builder, *_operands(context, builder, *rest))
        )


def _arithmetic(instruction: str) -> Callable[[Any, Any, Any], Any]:
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",))


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_binary(getattr(operator, _name), _arithmetic(_instruction))
    _define_binary(getattr(operator, f"i{_name}"), _arithmetic(_instruction))
# As for Python's floats, a NaN in the first argument is kept.
_define_binary(min, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a))
_define_binary(max, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a))
type_callable(math.sqrt)(lambda _: lambda a: a if isinstance(a, Lanes) else None)


@lower_builtin(math.sqrt, Lanes)
def _sqrt(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return _call(builder, f"llvm.sqrt.{signature.return_type.suffix}", arguments[0].type, *arguments)


@intrinsic
def if_below(typing_context: Any, value: Any, limit: Any, then: Any, otherwise: Any) -> Any:
    """In each lane: `then` if value < limit, else `otherwise`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        a, b, yes, no = _operands(context, builder, signature, arguments)
        return builder.select(builder.fcmp_ordered("<", a, b), yes, no)

    return value(value, limit, then, otherwise), generate


@intrinsic
def registers(typing_context: Any, start: Any) -> Any:
    """View a pointer to numbers, aligned to a register, as a pointer to registers."""
    result = types.CPointer(Lanes(start.dtype))
    return result(start), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(result)
    )


@intrinsic(prefer_literal=True)
def local_registers(typing_context: Any, like: Any, count: Any) -> Any:
    """Reserve a constant number of registers on the caller's stack, for the numbers that `like` points to."""
    result = types.CPointer(Lanes(like.dtype))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_value_type(result.dtype), size=count.literal_value)

    return result(like, count), generate


@intrinsic
def zeros(typing_context: Any, row: Any) -> Any:
    """Return a register of zeros, of the kind that `row` points to."""
    return row.dtype(row), lambda context, builder, _, args: context.get_value_type(row.dtype)(None)


@intrinsic
def convert(typing_context: Any, lanes: Any, kind: Any) -> Any:
    """Return the same lanes in another precision."""
    result = Lanes(kind.instance_type, lanes.count)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if result == lanes:
            return arguments[0]
        change = builder.fpext if result.real.bitwidth > lanes.real.bitwidth else builder.fptrunc
        return change(arguments[0], context.get_value_type(result))

    return result(lanes, kind), generate


@intrinsic
def any_infinite(typing_context: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        infinite = builder.fcmp_ordered("==", arguments[0], arguments[0].type([math.inf] * lanes.count))
        bits = ir.IntType(lanes.count)
        return builder.icmp_unsigned("!=", builder.bitcast(infinite, bits), bits(0))

    return types.boolean(lanes), generate


@intrinsic
def totals(typing_context: Any, start: Any) -> Any:
    """Return a register whose lane i is the sum of register i, for as many registers as there are lanes."""
    count = start.dtype.count

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = [builder.load(builder.gep(arguments[0], [_INT32(i)])) for i in range(count)]
        even, odd = range(0, 2 * count, 2), range(1, 2 * count, 2)
        while len(values) > 1:
            values = [
                builder.fadd(_shuffle(builder, a, b, even), _shuffle(builder, a, b, odd))
                for a, b in zip(values[::2], values[1::2], strict=True)
            ]
        return values[0]

    return start.dtype(start), generate


@intrinsic
def transpose_registers(typing_context: Any, start: Any) -> Any:
    """Transpose, in place, the square of as many registers as there are lanes."""
    count = start.dtype.count

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        places = [builder.gep(arguments[0], [_INT32(i)]) for i in range(count)]
        values = list(map(builder.load, places))
        for _ in range(count.bit_length() - 1):
            values = [
                _shuffle(builder, a, b, range(parity, 2 * count, 2))
                for parity in (0, 1)
                for a, b in zip(values[::2], values[1::2], strict=True)
            ]
        for value, place in zip(values, places, strict=True):
            builder.store(value, place)
        return context.get_dummy_value()

    return types.void(start), generate


@intrinsic
def total(typing_context: Any, lanes: Any) -> Any:
    """Return the sum of a register's lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return functools.reduce(
            builder.fadd, (builder.extract_element(arguments[0], _INT32(i)) for i in range(lanes.count))
        )

    return lanes.real(lanes), generate


@intrinsic
def lane_count(typing_context: Any, start: Any) -> Any:
    """Return how many of the numbers at a pointer fill a register."""
    return types.int64(start), lambda context, *_: context.get_constant(types.int64, Lanes(start.dtype).count)


def _place(builder: Any, lanes: Lanes, vector: Any, start: Any, count: Any) -> tuple[Any, Any, Any]:
    """Return the address, alignment and mask of a masked access."""
    limit = _broadcast(builder, builder.trunc(count, _INT32), lanes.count)
    mask = builder.icmp_signed("<", limit.type(list(range(lanes.count))), limit)
    return builder.bitcast(start, vector.as_pointer()), _INT32(lanes.real.bitwidth // 8), mask


@intrinsic
def load(typing_context: Any, start: Any, count: Any) -> Any:
    """Return a register of the first `count` numbers at a pointer, then zeros. No more memory is read."""
    lanes = Lanes(start.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = context.get_value_type(lanes)
        place = _place(builder, lanes, vector, *arguments)
        return _call(builder, f"llvm.masked.load.{lanes.suffix}.p0", vector, *place, vector(None))

    return lanes(start, types.int64), generate


@intrinsic
def store(typing_context: Any, start: Any, count: Any, lanes: Any) -> Any:
    """Write a register's first `count` lanes at a pointer."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = _place(builder, lanes, arguments[2].type, *arguments[:2])
        _call(builder, f"llvm.masked.store.{lanes.suffix}.p0", ir.VoidType(), arguments[2], *place)
        return context.get_dummy_value()

    return types.void(start, types.int64, lanes), generate
