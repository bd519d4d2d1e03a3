"""Kernels that check Avro and Protobuf messages against a table of fields, and write a tape.

The tape has an entry for each value, in the order of the message: its field, its number or its
place, and its length. What is inside a record or an array follows it, and its length is minus the
number of those entries. A library's batch reader fails all messages for one; here it costs itself.

Every helper takes a position and returns the one after what it read, or a negative fault.
"""

import numpy as np

from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Bytes, Flags, Ints, Ints2D
from streamjoin.kernels.bytewise import byte_at, varint, zigzag
from streamjoin.kernels.compiling import inlined, kernel

# How a value is encoded. A FIXED one has SIZE bytes. With a SIZE, a ZIGZAG is an index below it,
# and BYTES are no longer than it.
NULL, BOOLEAN, VARINT, ZIGZAG, WORD32, WORD64, FIXED, BYTES, TEXT, RECORD, ARRAY, UNION = range(12)
# A field's children are the COUNT fields from FIRST. The last two are Protobuf's.
ENCODING, SIZE, FIRST, COUNT, NUMBER, REPEATED = FIELD_COLUMNS = range(6)
FIELD, VALUE, LENGTH = TAPE_COLUMNS = range(3)
# For each record or array that is open: its entry, and its items left (Avro) or its end (Protobuf).
ENTRY, REST = STACK_COLUMNS = range(2)

DAMAGED, TOO_DEEP, _TAPE_FULL = -1, -2, -3
# An Avro null takes no bytes, so a few bytes could claim an array of any length.
_MOST_ENTRIES_A_BYTE = 64
_WIRE_VARINT, _WIRE_64, _WIRE_BYTES, _WIRE_32 = 0, 1, 2, 5
UNFRAMED, BY_GUID = -1, -2
ID_BYTES, GUID_BYTES = 5, 17


@inlined
def _is_text(data: Bytes, at: int, end: int) -> bool:
    while 0 <= at < end:
        at = bytewise.plain_end(data, at, end)
        if at < end:
            at = at + 1 if byte_at(data, at) < 0x80 else bytewise.character_end(data, at, end)
    return at >= 0


@inlined
def _scalar(
    data: Bytes, at: int, end: int, encoding: int, size: int, is_avro: bool
) -> tuple[int, int, int]:
    """Its value and length for the tape, and the position."""
    if encoding == VARINT:
        value, at = varint(data, at, end)
        return value, 0, at
    if encoding == ZIGZAG:
        value, at = zigzag(data, at, end)
        return value, 0, DAMAGED if size and not 0 <= value < size else at
    if encoding in (BOOLEAN, WORD32, WORD64):
        length = 8 if encoding == WORD64 else 4 if encoding == WORD32 else 1
        if at + length > end or (encoding == BOOLEAN and byte_at(data, at) > 1):
            return 0, 0, DAMAGED
        return int(np.int64(bytewise.word(data, at, length))), 0, at + length
    length = size
    if encoding >= BYTES:
        length, at = zigzag(data, at, end) if is_avro else varint(data, at, end)
    if at < 0 or not 0 <= length <= end - at or 0 < size < length:
        return 0, 0, DAMAGED
    if encoding == TEXT and not _is_text(data, at, at + length):
        return 0, 0, DAMAGED
    return at, length, at + length


@inlined
def _avro(
    data: Bytes, at: int, end: int, fields: Ints, field: int, stack: Ints, tape: Ints, n: int
) -> tuple[int, int]:
    """Returns the position, and the new number of entries."""
    depth, most = 0, n + _MOST_ENTRIES_A_BYTE * (end - at) + len(fields)
    while at >= 0 and n < most:
        own, entry = np.uint64(field), np.uint64(n)
        if fields[own, ENCODING] == UNION:
            branch, at = zigzag(data, at, end)
            if not 0 <= branch < fields[own, COUNT]:
                break
            field = fields[own, FIRST] + branch
            continue
        if n == len(tape):
            return _TAPE_FULL, n
        value = length = 0
        if fields[own, ENCODING] < RECORD:
            value, length, at = _scalar(
                data, at, end, fields[own, ENCODING], fields[own, SIZE], True
            )
        elif depth == len(stack):
            return TOO_DEEP, n
        else:
            stack[depth, ENTRY] = n
            stack[depth, REST] = fields[own, COUNT] if fields[own, ENCODING] == RECORD else 0
            depth += 1
        tape[entry, FIELD], tape[entry, VALUE], tape[entry, LENGTH] = field, value, length
        n += 1
        while depth:
            top = np.uint64(depth - 1)
            parent, rest = np.uint64(tape[np.uint64(stack[top, ENTRY]), FIELD]), stack[top, REST]
            is_array = fields[parent, ENCODING] == ARRAY
            if is_array and not rest:
                rest, at = zigzag(data, at, end)
                if rest < 0:
                    # Such a block also gives its size in bytes.
                    rest, at = -rest, zigzag(data, at, end)[1]
            if rest:
                field = fields[parent, FIRST] + (0 if is_array else fields[parent, COUNT] - rest)
                stack[top, REST] = rest - 1
                break
            tape[np.uint64(stack[top, ENTRY]), LENGTH] = stack[top, ENTRY] + 1 - n
            depth -= 1
        if not depth:
            return at, n
    return DAMAGED, n


@kernel
def avro(
    data: Bytes,
    starts: Ints,
    ends: Ints,
    first: int,
    fields: Ints2D,
    stack: Ints2D,
    tape: Ints2D,
    n: int,
    tops: Ints,
) -> tuple[int, int]:
    """Read messages of field 0, from `first`, while the tape has room after its `n` entries.

    `tops` gets each one's entry, or its fault. A negative start is where the message before ended,
    as in a file. Returns the next message, and the new number of entries.
    """
    for message in range(first, len(starts)):
        at, after = _avro(data, starts[message], ends[message], fields, 0, stack, tape, n)
        if at == _TAPE_FULL:
            return message, n
        if message + 1 < len(starts) and starts[message + 1] < 0:
            starts[message + 1] = at
        elif at != ends[message]:
            at = min(at, DAMAGED)
        tops[message], n = (n, after) if at >= 0 else (at, n)
    return len(starts), n


@inlined
def _wire_type(encoding: int) -> int:
    if encoding <= ZIGZAG:
        return _WIRE_VARINT
    return _WIRE_32 if encoding == WORD32 else _WIRE_64 if encoding == WORD64 else _WIRE_BYTES


@inlined
def _numbered(fields: Ints, parent: int, number: int, previous: int) -> int:
    """The child of that number, or -1. It nearly always is the one after the `previous`."""
    first, count = fields[np.uint64(parent), FIRST], fields[np.uint64(parent), COUNT]
    field = previous if first <= previous < first + count else first - 1
    for _ in range(count):
        field = field + 1 if field + 1 < first + count else first
        if fields[np.uint64(field), NUMBER] == number:
            return field
    return -1


@inlined
def _protobuf(
    data: Bytes, at: int, end: int, fields: Ints, stack: Ints, tape: Ints, n: int
) -> tuple[int, int]:
    if n == len(tape):
        return _TAPE_FULL, n
    stack[0, ENTRY], stack[0, REST], tape[n, FIELD], tape[n, VALUE] = n, end, 0, 0
    depth, field, n = 1, -1, n + 1
    while depth and at >= 0:
        entry, end = stack[np.uint64(depth - 1), ENTRY], stack[np.uint64(depth - 1), REST]
        if at == end:
            tape[np.uint64(entry), LENGTH], depth = entry + 1 - n, depth - 1
            field = tape[np.uint64(entry), FIELD]
            continue
        tag, at = varint(data, at, end)
        wire = tag & 7
        if tag >> 3 <= 0 or wire not in (_WIRE_VARINT, _WIRE_64, _WIRE_BYTES, _WIRE_32):
            return DAMAGED, n
        field = _numbered(fields, tape[np.uint64(entry), FIELD], tag >> 3, field)
        if field < 0:
            unknown = WORD32 if wire == _WIRE_32 else (VARINT, WORD64, BYTES)[wire]
            at = _scalar(data, at, end, unknown, 0, False)[2]
            continue
        encoding, stop = fields[np.uint64(field), ENCODING], at + 1
        if encoding == RECORD or wire != _wire_type(encoding):
            # Otherwise it must be numbers that are packed into one run of bytes.
            if wire != _WIRE_BYTES or not (encoding == RECORD or fields[field, REPEATED]):
                return DAMAGED, n
            at, _, stop = _scalar(data, at, end, BYTES, 0, False)
            if stop < 0:
                return stop, n
            end = stop
        if encoding == RECORD:
            if n == len(tape) or depth == len(stack):
                return _TAPE_FULL if n == len(tape) else TOO_DEEP, n
            stack[depth, ENTRY], stack[depth, REST] = n, end
            tape[n, FIELD], tape[n, VALUE] = field, 0
            depth, n = depth + 1, n + 1
            continue
        while 0 <= at < stop:
            if n == len(tape):
                return _TAPE_FULL, n
            value, length, at = _scalar(data, at, end, encoding, 0, False)
            own = np.uint64(n)
            tape[own, FIELD], tape[own, VALUE], tape[own, LENGTH] = field, value, length
            n += 1
    return at, n


@kernel
def protobuf(
    data: Bytes,
    starts: Ints,
    ends: Ints,
    first: int,
    fields: Ints2D,
    stack: Ints2D,
    tape: Ints2D,
    n: int,
    tops: Ints,
) -> tuple[int, int]:
    """As `avro`."""
    for message in range(first, len(starts)):
        at, after = _protobuf(data, starts[message], ends[message], fields, stack, tape, n)
        if at == _TAPE_FULL:
            return message, n
        tops[message], n = (n, after) if at >= 0 else (at, n)
    return len(starts), n


@inlined
def _after(tape: Ints, entry: int) -> int:
    return int(entry + 1 - min(tape[np.uint64(entry), LENGTH], 0))


@kernel
def children(tape: Ints2D, parents: Ints, slot_of: Ints, found: Ints2D) -> None:
    """`found[slot, i]` gets the last entry in `parents[i]` of a field with that slot."""
    for i in range(len(parents)):
        entry, end = parents[i] + 1, _after(tape, parents[i]) if parents[i] >= 0 else 0
        while entry < end:
            slot = slot_of[np.uint64(tape[np.uint64(entry), FIELD])]
            if slot >= 0:
                found[np.uint64(slot), i] = entry
            entry = _after(tape, entry)


@kernel
def items(tape: Ints2D, parents: Ints, slot_of: Ints, found: Ints, offsets: Ints) -> None:
    """`found` gets all entries in each parent of a field with a slot, between its `offsets`."""
    n = offsets[0] = 0
    for i in range(len(parents)):
        entry, end = parents[i] + 1, _after(tape, parents[i]) if parents[i] >= 0 else 0
        while entry < end:
            if slot_of[np.uint64(tape[np.uint64(entry), FIELD])] >= 0:
                found[n] = entry
                n += 1
            entry = _after(tape, entry)
        offsets[i + 1] = n


@kernel
def frames(offsets: Ints, data: Bytes, present: Flags, ids: Ints) -> None:
    """The schema's id with which a registry's serializer begins each message."""
    for i in range(len(ids)):
        at, size = offsets[i], (offsets[i + 1] - offsets[i]) * present[i]
        ids[i] = UNFRAMED
        if size >= ID_BYTES and byte_at(data, at) == 0:
            number = 0
            for place in range(at + 1, at + ID_BYTES):
                number = number << 8 | byte_at(data, place)
            ids[i] = number
        elif size >= GUID_BYTES and byte_at(data, at) == 1:
            ids[i] = BY_GUID


@kernel
def message_indexes(data: Bytes, starts: Ints, ends: Ints, paths: Ints) -> None:
    """Move each start past the indexes that say which message of a .proto file follows.

    `paths` gets each index plus one, as digits in base 4096 with the first lowest; or DAMAGED.
    """
    for i in range(len(starts)):
        count, at = zigzag(data, starts[i], ends[i])
        path = int(count == 0) if 0 <= count <= 5 else DAMAGED
        for place in range(count if path == 0 else 0):
            index, at = zigzag(data, at, ends[i])
            path |= index + 1 << 12 * place if 0 <= index < 4095 else DAMAGED
        starts[i], paths[i] = (at, path) if at >= 0 else (ends[i], DAMAGED)
