"""SIMD vectors for kernels, as portable LLVM code. No access is bounds-checked."""

import operator
from collections.abc import Iterable
from math import prod
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

# Size in bytes of an AVX2 register, and of the lookup table of `look_up_lanes`.
LANES = 32
TABLE_BYTES = 96
# A run is a segment of this many pixels along a row. A patch consists of runs.
RUN_LENGTH = 8


def allocate_zeros(shape: tuple[int, ...], dtype: Any = np.uint8) -> np.ndarray:
    """Return zeros whose buffer extends a run past their end, where a vector may access it."""
    return np.zeros(prod(shape) + RUN_LENGTH, dtype)[:-RUN_LENGTH].reshape(shape)


class _Vector(types.Type):
    """The numba type of a SIMD vector, which LLVM splits into the registers that the CPU has.

    Unlike in an auto-vectorised loop, it stays in registers across an inner loop, and keeps its
    narrow element type. It supports `+`, `-`, `*`, `/`, `&` and `>>`, whose right operand may be a
    scalar and is converted to the left one's type. Integers wrap around, and widen as unsigned.
    """

    def __init__(self, dtype: Any, length: int) -> None:
        self.dtype = dtype
        self.length = length
        super().__init__(f"Vector({dtype}, {length})")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        element_type = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element_type, vector.length))


def _emit_conversion(context: Any, builder: Any, value: Any, source: Any, target: _Vector) -> Any:
    """Convert a vector's elements, or broadcast a scalar."""
    target_type = context.get_value_type(target)
    if not isinstance(source, _Vector):
        element = context.cast(builder, value, source, target.dtype)
        vector = builder.insert_element(target_type(None), element, ir.IntType(32)(0))
        return builder.shuffle_vector(
            vector, vector, ir.VectorType(ir.IntType(32), target.length)(None)
        )
    if source == target:
        return value
    if isinstance(target.dtype, types.Float):
        # CPUs convert between floats and int32, but not narrower or unsigned integers.
        int32_vector = _Vector(types.int32, source.length)
        return builder.sitofp(
            _emit_conversion(context, builder, value, source, int32_vector), target_type
        )
    if isinstance(source.dtype, types.Float):
        int32_vector = _Vector(types.int32, source.length)
        integers = builder.fptosi(value, context.get_value_type(int32_vector))
        return _emit_conversion(context, builder, integers, int32_vector, target)
    is_wider = target.dtype.bitwidth > source.dtype.bitwidth
    return (builder.zext if is_wider else builder.trunc)(value, target_type)


def _register_operators(
    functions: list[Any], integer_instruction: str, float_instruction: str
) -> None:
    def infer_type(_context: Any) -> Any:
        return lambda left, right: left if isinstance(left, _Vector) else None

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, other = signature.args
        name = float_instruction if isinstance(vector.dtype, types.Float) else integer_instruction
        return getattr(builder, name)(
            args[0], _emit_conversion(context, builder, args[1], other, vector)
        )

    for function in functions:
        type_callable(function)(infer_type)
        lower_builtin(function, _Vector, types.Any)(generate_code)


_register_operators([operator.add, operator.iadd], "add", "fadd")
_register_operators([operator.sub], "sub", "fsub")
_register_operators([operator.mul, operator.imul], "mul", "fmul")
_register_operators([operator.truediv], "udiv", "fdiv")
_register_operators([operator.and_, operator.iand], "and_", "and_")
_register_operators([operator.rshift], "lshr", "lshr")


def _emit_pointer(context: Any, builder: Any, signature: Any, args: Any, vector: _Vector) -> Any:
    """Return a pointer to a `vector` in the array `args[0]`, at the flat index `args[1]`."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    pointer_type = context.get_value_type(vector).as_pointer()
    return builder.bitcast(builder.gep(array.data, [args[1]]), pointer_type)


def _emit_nonzero(builder: Any, vector: Any) -> Any:
    return builder.icmp_unsigned("!=", vector, vector.type(None))


@intrinsic(prefer_literal=True)
def load_vector(_typing: Any, array: Any, _index: Any, length: Any) -> Any:
    """Return a constant `length` of a C-contiguous array from a flat index, unchecked."""
    vector = _Vector(array.dtype, length.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _emit_pointer(context, builder, signature, args, vector)
        return builder.load(pointer, align=1, typ=context.get_value_type(vector))

    return vector(array, types.int64, length), generate_code


@intrinsic
def store_vector(_typing: Any, array: Any, _index: Any, vector: Any) -> Any:
    """Write a vector to a C-contiguous array from a flat index, unchecked."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _emit_pointer(context, builder, signature, args, vector), align=1)
        return context.get_dummy_value()

    return types.void(array, types.int64, _Vector(array.dtype, vector.length)), generate_code


@intrinsic
def convert_vector(_typing: Any, vector: Any, dtype: Any) -> Any:
    """Convert the elements of a vector. Floats are truncated."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_conversion(context, builder, args[0], vector, signature.return_type)

    return _Vector(dtype.dtype, vector.length)(vector, dtype), generate_code


@intrinsic
def fill_like(_typing: Any, vector: Any, value: Any) -> Any:
    """Return a vector of the type of `vector`, with a scalar `value` in every lane."""

    def generate_code(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return _emit_conversion(context, builder, args[1], value, vector)

    return vector(vector, value), generate_code


@intrinsic
def select_lanes(_typing: Any, condition: Any, vector: Any, default: Any) -> Any:
    """Return `vector` in the lanes where the integer `condition` is non-zero, else `default`."""

    def generate_code(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        defaults = _emit_conversion(context, builder, args[2], default, vector)
        return builder.select(_emit_nonzero(builder, args[0]), args[1], defaults)

    return vector(condition, vector, default), generate_code


@intrinsic
def has_nonzero_lane(_typing: Any, vector: Any) -> Any:
    """Return whether any lane of an integer vector is non-zero."""

    def generate_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        bits = builder.bitcast(_emit_nonzero(builder, args[0]), ir.IntType(vector.length))
        return _emit_nonzero(builder, bits)

    return types.boolean(vector), generate_code


@intrinsic
def look_up_lanes(_typing: Any, table: Any, indices: Any, out: Any, start: Any) -> Any:
    """Set `out[i] = table[indices[i]]` for `LANES` bytes from `start`; `table` has 96 bytes.

    The IR is portable, and written so that LLVM lowers each 16 entries to one byte shuffle. A
    scalar loop would load one byte at a time.
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_type = ir.VectorType(ir.IntType(8), LANES)
        page_type = ir.VectorType(ir.IntType(8), 16)

        def get_vector_pointer(
            argument_index: int, offset: Any, pointee_type: Any = vector_type
        ) -> Any:
            """Return a vector pointer into the array argument at `argument_index`."""
            array = context.make_array(signature.args[argument_index])(
                context, builder, args[argument_index]
            )
            return builder.bitcast(builder.gep(array.data, [offset]), pointee_type.as_pointer())

        index = builder.load(get_vector_pointer(1, args[3]), align=1, typ=vector_type)
        # The high four bits of an index select a 16-byte page, and the low four an entry in it.
        entry = builder.and_(index, vector_type([0x0F] * LANES))
        page = builder.and_(index, vector_type([0xF0] * LANES))
        result = vector_type(None)
        for page_start in range(0, TABLE_BYTES, 16):
            entries = builder.load(
                get_vector_pointer(0, args[3].type(page_start), page_type), align=1, typ=page_type
            )
            shuffled = vector_type(None)
            for lane in map(ir.IntType(32), range(LANES)):
                value = builder.extract_element(entries, builder.extract_element(entry, lane))
                shuffled = builder.insert_element(shuffled, value, lane)
            is_on_page = builder.icmp_unsigned("==", page, vector_type([page_start] * LANES))
            result = builder.select(is_on_page, shuffled, result)
        builder.store(result, get_vector_pointer(2, args[3]), align=1)
        return context.get_dummy_value()

    return types.void(table, indices, out, types.int64), generate_code


@intrinsic
def compute_squared_distance(
    _typing: Any, source: Any, _corner: Any, runs: Any, patch: Any, weights: Any
) -> Any:
    """Return Σ weights · (source − patch)², over the runs of uint8 `source` at `corner + runs`.

    `patch` and `weights` are int16, with `RUN_LENGTH` entries per run. `len(runs)` is even.
    Each weight is at most 127 and their sum at most 66,000; larger ones overflow.
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def get_array(argument: int) -> Any:
            return context.make_array(signature.args[argument])(context, builder, args[argument])

        def load_value(argument: int, index: Any, ir_type: Any) -> Any:
            element = builder.gep(get_array(argument).data, [index])
            return builder.load(
                builder.bitcast(element, ir_type.as_pointer()), align=1, typ=ir_type
            )

        def shuffle_lanes(lanes: Iterable[int], first: Any, second: Any = None) -> Any:
            indices = list(lanes)
            selector = ir.VectorType(ir.IntType(32), len(indices))(indices)
            return builder.shuffle_vector(first, second or first, selector)

        run_type = ir.VectorType(ir.IntType(8), RUN_LENGTH)
        pair_type, wide_type = (ir.VectorType(ir.IntType(k), 2 * RUN_LENGTH) for k in (16, 32))
        run_count = get_array(2).nitems
        intp = run_count.type
        sums = cgutils.alloca_once_value(builder, ir.VectorType(ir.IntType(32), RUN_LENGTH)(None))
        with cgutils.for_range_slice(builder, intp(0), run_count, intp(2)) as (run, _):
            offsets = (load_value(2, k, intp) for k in (run, builder.add(run, intp(1))))
            run_pair = [load_value(0, builder.add(args[1], k), run_type) for k in offsets]
            values = builder.zext(shuffle_lanes(range(2 * RUN_LENGTH), *run_pair), pair_type)
            start = builder.mul(run, intp(RUN_LENGTH))
            errors = builder.sub(values, load_value(3, start, pair_type))
            weighted = builder.mul(errors, load_value(4, start, pair_type))
            # A widening multiplication with pairwise addition compiles to one instruction.
            squares = builder.mul(*(builder.sext(x, wide_type) for x in (errors, weighted)))
            even, odd = (shuffle_lanes(range(k, 2 * RUN_LENGTH, 2), squares) for k in (0, 1))
            builder.store(builder.add(builder.load(sums), builder.add(even, odd)), sums)
        total = builder.load(sums)
        for half in (4, 2, 1):
            total = builder.add(*(shuffle_lanes(range(k, k + half), total) for k in (0, half)))
        return builder.zext(builder.extract_element(total, ir.IntType(32)(0)), intp)

    return types.int64(source, types.int64, runs, patch, weights), generate_code
