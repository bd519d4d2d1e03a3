"""Machine instructions that Numba has no words for, as portable LLVM code.

None that takes an array touches memory past its end: there it reads zeros and writes nothing.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from streamjoin.kernels.arrays import Bytes

# How many bytes are compared or moved at once.
BLOCK = 32

_FLAG, _BYTE, _SMALL, _WORD, _WIDE = map(ir.IntType, (1, 8, 32, 64, 128))
_POINTER, _BLOCK = cgutils.voidptr_t, ir.VectorType(_BYTE, BLOCK)
_BYTES = types.Array(types.uint8, 1, "C")


def _address(context: Any, builder: Any, kind: Any, array: Any, at: Any) -> Any:
    start = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(start, [at]), _POINTER)


def _access(
    context: Any, builder: Any, kind: Any, array: Any, at: Any, unit: Any, value: Any = None
) -> Any:
    """Load a word or a block, or store `value`. At the array's end it goes by way of the stack."""
    length = context.make_array(kind)(context, builder, array).nitems
    address = _address(context, builder, kind, array, at)
    with builder.goto_entry_block():
        spare = builder.alloca(unit)
    fits = builder.icmp_signed("<=", builder.add(at, _WORD(8 if unit is _WORD else BLOCK)), length)
    with builder.if_else(fits, likely=True) as (within, at_the_end):
        with within:
            typed = builder.bitcast(address, unit.as_pointer())
            if value is None:
                whole = builder.load(typed, align=1)
            else:
                builder.store(value, typed, align=1)
            whole_from = builder.block
        with at_the_end:
            rest = builder.sub(length, at)
            rest = builder.select(builder.icmp_signed(">", rest, _WORD(0)), rest, _WORD(0))
            builder.store(unit(None) if value is None else value, spare)
            ends = [builder.bitcast(spare, _POINTER), address]
            cgutils.raw_memcpy(builder, *(ends if value is None else ends[::-1]), rest, 1)
            part, part_from = builder.load(spare), builder.block
    if value is not None:
        return None
    loaded = builder.phi(unit)
    loaded.add_incoming(whole, whole_from)
    loaded.add_incoming(part, part_from)
    return loaded


def _bits(builder: Any, flags: Any) -> Any:
    return builder.zext(builder.bitcast(flags, ir.IntType(BLOCK)), _WORD)


def _load(_: Any, data: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _access(context, builder, data, values[0], values[1], _WORD)

    return types.uint64(data, types.int64), emit


def _store(_: Any, bits: Any, out: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        _access(context, builder, out, values[1], values[2], _WORD, values[0])

    return types.void(types.uint64, out, types.int64), emit


def _move_block(_: Any, data: Any, start: Any, out: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        block = _access(context, builder, data, values[0], values[1], _BLOCK)
        _access(context, builder, out, values[2], values[3], _BLOCK, block)

    return types.void(data, types.int64, out, types.int64), emit


def _move(_: Any, data: Any, start: Any, length: Any, out: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        source = _address(context, builder, data, *values[:2])
        target = _address(context, builder, out, *values[3:])
        cgutils.raw_memcpy(builder, target, source, values[2], 1)

    return types.void(data, types.int64, types.int64, out, types.int64), emit


def marker(*ranges: bytes) -> Callable[[Bytes, int], Any]:
    """Makes an instruction that sets bit i if data[at + i] is in a range, such as b"09" or b"e".

    A range may wrap around: b":/" is all but the digits.
    """

    def define(_: Any, data: Any, at: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            block = _access(context, builder, data, values[0], values[1], _BLOCK)
            above = (builder.sub(block, _BLOCK([each[0]] * BLOCK)) for each in ranges)
            spans = (_BLOCK([(each[-1] - each[0]) % 256] * BLOCK) for each in ranges)
            flags = (builder.icmp_unsigned("<=", a, b) for a, b in zip(above, spans, strict=True))
            return _bits(builder, reduce(builder.or_, flags))

        return types.uint64(data, types.int64), emit

    made: Callable[[Bytes, int], Any] = intrinsic(define)
    return made


def _differences(_: Any, data: Any, at: Any, other: Any, start: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        first = _access(context, builder, data, values[0], values[1], _BLOCK)
        second = _access(context, builder, other, values[2], values[3], _BLOCK)
        return _bits(builder, builder.icmp_unsigned("!=", first, second))

    return types.uint64(data, types.int64, other, types.int64), emit


def _trailing_zeros(_: Any, bits: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, values: builder.cttz(*values, _FLAG(0))


def _leading_zeros(_: Any, bits: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, values: builder.ctlz(*values, _FLAG(0))


def _high_product(_: Any, first: Any, second: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        product = builder.mul(*(builder.zext(each, _WIDE) for each in values))
        return builder.trunc(builder.lshr(product, _WIDE(64)), _WORD)

    return types.uint64(types.uint64, types.uint64), emit


def _bytes_at(context: Any, builder: Any, start: Any, length: Any) -> Any:
    array = context.make_array(_BYTES)(context, builder)
    shape = {"shape": [length], "strides": [_WORD(1)], "itemsize": _WORD(1)}
    context.populate_array(array, data=start, meminfo=None, **shape)
    return array._getvalue()


def _memory(_: Any, address: Any, length: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _bytes_at(context, builder, builder.inttoptr(values[0], _POINTER), values[1])

    return _BYTES(types.int64, types.int64), emit


def _unchecked(_: Any, data: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        start = context.make_array(data)(context, builder, values[0]).data
        return _bytes_at(context, builder, start, _WORD(2**63 - 1))

    return _BYTES(data), emit


def _attributes(*names: str) -> Callable[[], None]:
    def define(_: Any) -> Any:
        def emit(_: Any, builder: Any, *__: Any) -> None:
            for name in names:
                builder.function.attributes.add(name)

        return types.void(), emit

    made: Callable[[], None] = intrinsic(define)
    return made


def _prefetch(_: Any, array: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        arguments = _address(context, builder, array, *values), _SMALL(0), _SMALL(3), _SMALL(1)
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in arguments])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, arguments)

    return types.void(array, types.int64), emit


# Eight bytes as an unsigned number, the first lowest.
load: Callable[[Bytes, int], Any] = intrinsic(_load)
store: Callable[[Any, Bytes, int], None] = intrinsic(_store)
move_block: Callable[[Bytes, int, Bytes, int], None] = intrinsic(_move_block)
# The exception: this is memcpy, and checks nothing.
move: Callable[[Bytes, int, int, Bytes, int], None] = intrinsic(_move)
# A bit for each byte in which two blocks differ, the first lowest.
differences: Callable[[Bytes, int, Bytes, int], Any] = intrinsic(_differences)
# Both are 64 for zero.
trailing_zeros: Callable[[Any], int] = intrinsic(_trailing_zeros)
leading_zeros: Callable[[Any], int] = intrinsic(_leading_zeros)
# The upper 64 bits of the product of two unsigned numbers.
high_product: Callable[[Any, Any], Any] = intrinsic(_high_product)
# So many bytes at an address, as an array. The kernel's caller must keep them alive.
memory: Callable[[int, int], Bytes] = intrinsic(_memory)
# The same bytes with no end, so that no check for it is compiled. See `arrays.padded`.
unchecked: Callable[[Bytes], Bytes] = intrinsic(_unchecked)
# First in a `@called` function, these keep it out of its caller, whose loop needs the registers.
out_of_line, seldom = _attributes("noinline"), _attributes("noinline", "cold")
# Asks the processor for an array's element, counted through all its axes. Any index is safe.
prefetch: Callable[[Any, int], None] = intrinsic(_prefetch)
