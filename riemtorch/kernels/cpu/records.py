"""Hand a named tuple to a kernel, which takes one address.

Its fields are integers, floats, arrays and other such tuples, and each number or array takes one word.
"""

import ctypes
import functools
from typing import Any, TypeAlias

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

Int32s: TypeAlias = NDArray[np.int32]
Int64s: TypeAlias = NDArray[np.int64]
Reals: TypeAlias = NDArray[np.float64]

_ENTRIES = {Int32s: types.int32, Int64s: types.int64, Reals: types.float64}
_DTYPES = {array: np.dtype(entry.name) for array, entry in _ENTRIES.items()}
_WORDS = dict.fromkeys([int, *_ENTRIES], ctypes.c_int64) | {float: ctypes.c_double}


@functools.cache
def structure(record_class: Any) -> Any:
    """Return the C structure with the record's fields, which can be set by name."""
    fields = [
        (name, _WORDS.get(kind) or structure(kind)) for name, kind in record_class.__annotations__.items()
    ]
    return type(record_class.__name__, (ctypes.Structure,), {"_fields_": fields})


def word_of(record_class: Any, name: str) -> int:
    """Return a field's position, for a kernel that writes to it."""
    return getattr(structure(record_class), name).offset // 8


def pack(record: Any) -> Any:
    """Return the record as a C structure. The caller keeps the record, and so its arrays, alive."""
    words = []
    for value, (name, kind) in zip(record, type(record).__annotations__.items(), strict=True):
        if kind in _DTYPES and not (value.dtype == _DTYPES[kind] and value.flags.c_contiguous):
            raise TypeError(f"{name} must be a contiguous array of {_DTYPES[kind]}")
        words.append(value.ctypes.data if kind in _DTYPES else value)
    return structure(record.__class__)(*words)


def reader(record_class: Any) -> Any:
    """Return a function for kernels, from a structure's address and a precision to the record.

    The record is a value, so loops keep it in registers. Its floats have that precision, and its arrays are pointers.
    """

    @intrinsic
    def read(typing_context: Any, address: Any, real: Any) -> Any:
        stored, result = (_numba_type(record_class, kind) for kind in (types.float64, real.instance_type))

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            packed = builder.load(builder.inttoptr(arguments[0], context.get_value_type(stored).as_pointer()))
            return _converted(context, builder, packed, stored, result)

        return result(address, real), generate

    return read


def _numba_type(kind: Any, real: Any) -> Any:
    if kind in _WORDS:
        return types.CPointer(_ENTRIES[kind]) if kind in _ENTRIES else real if kind is float else types.int64
    return types.BaseTuple.from_types(
        [_numba_type(field, real) for field in kind.__annotations__.values()], kind
    )


def _converted(context: Any, builder: Any, value: Any, stored: Any, result: Any) -> Any:
    if not isinstance(stored, types.BaseTuple):
        return context.cast(builder, value, stored, result)
    fields = [
        _converted(context, builder, builder.extract_value(value, i), stored[i], result[i])
        for i in range(len(stored))
    ]
    return context.make_tuple(builder, result, fields)
