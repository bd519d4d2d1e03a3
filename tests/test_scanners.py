"""The kernels that read text, against Python's own `json`, `csv` and `datetime`.

They index raw memory, so after changing one, run `make bounds`.
"""

import csv
import ctypes
import io
import json
import math
import mmap
import random
import struct
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

from streamjoin.data import columns, json_objects, numbers
from streamjoin.formats import chunks, times
from streamjoin.formats.json import json_rows, json_split
from streamjoin.formats.source import Reading
from streamjoin.kernels.arrays import PADDING
from tests.reading import read, write

TEXTS = [
    "",
    "a",
    "lab 1",
    'say "hi"',
    "back\\slash",
    "ü",
    "温度",
    "😀",
    "a\nb",
    "\t",
    "{[,:]}",
    "NaN -Infinity " * 5,
    "\0",
]
NOISE = [bytes([b]) for b in b'{}[]",:\\ \n0123456789.eE+-ntfuNI\x00\x7f\x80\xc3\xed\xf4\xff']


def value(rng, depth=0):
    kind = rng.randrange(8 if depth < 3 else 6)
    if kind >= 6:
        inner = [value(rng, depth + 1) for _ in range(rng.randrange(3))]
        return inner if kind == 6 else {rng.choice(TEXTS): each for each in inner}
    number = rng.choice([rng.random() * 10 ** rng.randint(-9, 25), float("nan"), -float("inf")])
    return [None, rng.random() < 0.5, rng.randint(-(2**70), 2**70), 0, number, rng.choice(TEXTS)][
        kind
    ]


def record(rng):
    return {rng.choice(TEXTS[:-1]): value(rng) for _ in range(rng.randrange(5))}


def spelt(rng, message):
    spacing = rng.choice([{}, {"separators": (",", ":")}, {"indent": 1}, {"indent": "\t"}])
    return json.dumps(message, ensure_ascii=rng.random() < 0.5, **spacing).encode()


def mutated(rng, text):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(text) + 1)
        rest = rng.choice([text[at:], text[at + 1 :], text[at + 1 :], b""])
        text = text[:at] + rng.choice([b"", rng.choice(NOISE)]) + rest
    return text


def present(row):
    return {name: each for name, each in row.items() if each is not None}


def python_reads(text):
    """The rows of a message, or None if it is unreadable."""
    try:
        message = json.loads(text.decode(), parse_constant=lambda _: None)
    except ValueError:
        return None if text.strip(b" \t\r\n") else []
    rows = message if isinstance(message, list) else [message]
    return list(map(present, rows)) if all(isinstance(row, dict) for row in rows) else None


@pytest.mark.parametrize("seed", range(4))
def test_messages_are_read_as_python_reads_them(seed):
    rng = random.Random(seed)
    for _ in range(25):
        texts = [
            spelt(rng, rng.choice([record(rng), [record(rng), record(rng)]])) for _ in range(200)
        ]
        texts = [mutated(rng, text) if rng.random() < 0.6 else text for text in texts]
        decoded = json_rows.decode(*columns.buffers(pl.Series(texts)))
        found = [[] for _ in texts]
        for message, row in zip(decoded.message, json_objects.encode(decoded.rows), strict=True):
            assert "\n" not in row
            found[message].append(present(json.loads(row, parse_constant=pytest.fail)))
        for message in (each for some in decoded.unreadable.values() for each in some):
            assert not found[message]
            found[message] = None
        for text, rows in zip(texts, found, strict=True):
            # Half a surrogate pair cannot be in a column's name.
            assert rows == python_reads(text) or (rows and b"\\ud" in text), text


def test_no_kernel_reads_past_the_padding_or_heeds_what_is_in_it():
    """Bounds checks do not reach these reads, so the page after the bytes is made unreadable."""
    rng, size = random.Random(0), 16 * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    for _ in range(100):
        text = spelt(rng, record(rng))
        text = text[: rng.choice([None, rng.randrange(1, len(text))])]
        data = memory[size - len(text) - PADDING : size]
        data[:] = list(text + bytes([rng.choice(b'1"}e.')]) * PADDING)
        decoded = json_rows.decode(np.array([0, len(text)]), data)
        found = [present(json.loads(row)) for row in json_objects.encode(decoded.rows)]
        assert found == (python_reads(text) or [])
        ends = [at for at, byte in enumerate(data) if byte == ord("\n")]
        assert json_split.line_ends(data).tolist() == [*ends, len(data)]


def test_text_is_quoted_and_unquoted_as_python_does_it():
    rng = random.Random(0)
    letters = [*map(chr, range(0x82)), *"\u07ff\u0800\ud7ff\ue000\uffff\U00010000\U0010ffff😀"]
    texts = [None, *("".join(rng.choices(letters, k=rng.randrange(6))) for _ in range(5_000))]
    quoted = columns.to_json(pl.Series(texts)).cast(pl.String).to_list()
    assert quoted == [None, *(json.dumps(text, ensure_ascii=False) for text in texts[1:])]
    escaped = pl.Series([None, *(json.dumps(text).encode() for text in texts[1:])])
    assert columns.text(escaped).to_list() == texts
    odd = [rb'"\/\u00C4"', rb'"\ud83dx\ude00\ud83d"', rb'["a\n"]', b"1.50"]
    assert list(columns.text(pl.Series(odd))) == ["/Ä", r"\ud83dx\ude00\ud83d", r'["a\n"]', "1.50"]


def floats(rng, count):
    """Of any bits, of few digits, and beside the powers of two and ten."""
    found = [0.0, -0.0, *(base**power for base in (2.0, 10.0) for power in range(-323, 309))]
    found += [math.nextafter(each, way) for each in found for way in (0, math.inf)]
    for _ in range(count):
        found += struct.unpack("d", rng.randbytes(8))
        found.append(float(f"{rng.randint(-(10 ** rng.randrange(18)), 99)}e{rng.randint(-25, 20)}"))
    return [each for each in found if math.isfinite(each)]


def test_numbers_are_written_with_pythons_digits_and_as_polars_spells_them():
    rng = random.Random(0)
    given = pl.Series(floats(rng, 10_000))
    written = columns.to_json(given).cast(pl.String)
    assert written.equals(given.cast(pl.String))
    assert list(map(Decimal, written)) == [Decimal(repr(each)) for each in given]
    wholes = [-(2**63), 2**63 - 1, *(10**n - less for n in range(19) for less in (0, 1))]
    wholes += [rng.randint(-(2**n), 2**n) for n in range(63) for _ in range(50)]
    assert columns.to_json(pl.Series(wholes)).to_list() == [b"%d" % each for each in wholes]
    assert columns.to_json(pl.Series([math.nan, -math.inf, None])).null_count() == 3


def test_numbers_are_read_as_python_reads_them():
    rng = random.Random(0)
    texts = [repr(each) for each in floats(rng, 5_000)]
    for _ in range(10_000):
        digits = str(rng.randrange(10 ** rng.randint(1, 22)))
        point = rng.randint(1, len(digits))
        texts += [digits, f"-{digits[:point]}.{digits[point:]}0", f"0.{'0' * point}{digits}E+9"]
        # Exactly between two floats.
        texts.append(f"{Decimal(2 * rng.randrange(2**52, 2**53) + 1) * 2 ** Decimal(point - 5)}")
    texts += [str(2**63 - 1), str(-(2**63)), "+5", "5.", ".5", "007", "-0"]
    values, bad = columns.numbers(pl.Series(texts))
    assert list(map(repr, values.tolist())) == [repr(float(each)) for each in texts]
    assert not bad.any()
    wholes = [int(each) if each.lstrip("+-").isdigit() else None for each in texts]
    fitting = [each if each is not None and -(2**63) <= each < 2**63 else None for each in wholes]
    assert numbers.wholes(columns.exact(pl.Series(texts))[0]).to_list() == fitting
    assert columns.numbers(pl.Series(["-", "1e", "1e+", "1.2.3", "1x", "--1", "1e999"]))[1].all()


def test_rows_are_written_as_python_writes_them_wherever_their_values_lie():
    rng = random.Random(0)

    def row():
        text = "".join(rng.choices([*TEXTS, "x" * 31, "\x01" * 40], k=rng.randrange(5)))
        made = {"": text, 'n"': rng.randint(-(2**63), 2**62), "x": rng.random() + 1, "b": not text}
        return {name: rng.choice([each, each, each, None]) for name, each in made.items()}

    rows = [row() for _ in range(2_000)]
    frame = pl.concat([pl.DataFrame(rows[:900]), pl.DataFrame(rows[900:])], rechunk=False)
    lines = [json.dumps(each, ensure_ascii=False, separators=(",", ":")) for each in rows]
    for start, stop in [(0, 2_000), (0, 0), (3, 4), (13, 800), (777, 1_999)]:
        assert json_objects.encode(frame[start:stop]).to_list() == lines[start:stop]
        quoted = columns.to_json(frame[:, 0])[start:stop]
        assert columns.text(quoted).to_list() == [each[""] for each in rows[start:stop]]


@pytest.mark.parametrize("seed", range(4))
def test_a_json_file_is_cut_alike_wherever_its_chunks_end(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)

    def pieces(text, size):
        monkeypatch.setattr(chunks, "CHUNK_BYTES", size)
        cut = chunks.message_file(write(tmp_path / "in.json", text), None, Reading())
        return [pair for c in cut for pair in zip(c.lines, c.raw.to_pylist(), strict=True)]

    for _ in range(40):
        messages = [rng.choice([record(rng), [record(rng), record(rng)], []]) for _ in range(8)]
        text = b"".join(
            spelt(rng, each) + rng.choice([b"\n", b"\r\n", b"\n\n"]) for each in messages
        )
        rows = [row for _, piece in pieces(text, 1 << 20) for row in python_reads(piece)]
        assert rows == [row for each in messages for row in python_reads(json.dumps(each).encode())]
        for each in (text, mutated(rng, text), mutated(rng, text)):
            whole = pieces(each, 1 << 20)
            assert pieces(each, rng.randint(4, 60)) == whole
            assert sum(len(piece) for _, piece in whole) == len(each)


@pytest.mark.parametrize(
    "text",
    [
        b'[\n{"a":1},{"a":2}, {"a":3}\n]\n',
        b'[\r\n {"a":1},{"a":2}\r\n ,{"a":3}]',
        b'[\n{"a":{"b":1}\n},\n{"a":{"b":2}\n,"c":3}]',
    ],
)
def test_a_line_in_braces_may_be_more_or_less_than_one_object(text, tmp_path, monkeypatch):
    for size in range(4, len(text) + 2):
        monkeypatch.setattr(chunks, "CHUNK_BYTES", size)
        cut = chunks.message_file(write(tmp_path / "in.json", text), None, Reading())
        pieces = (piece for chunk in cut for piece in chunk.raw.to_pylist())
        assert [row for piece in pieces for row in python_reads(piece) or []] == json.loads(text)


@pytest.mark.parametrize("seed", range(4))
def test_csv_is_read_as_python_reads_it(seed, tmp_path, monkeypatch):
    rng, cells = random.Random(seed), [*TEXTS[:9], "a,b", "a;b", '"', '""x', "x\r\ny", "a\tb"]
    for separator in ",;\t":
        rows = [[f"k{i}", *rng.choices(cells, k=3)] for i in range(40)]
        text, quoting = io.StringIO(), rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        ending = rng.choice(["\n", "\r\n"])
        writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator=ending)
        writer.writerows([["id", "a", "b", "c"], *rows])
        monkeypatch.setattr(chunks, "CHUNK_BYTES", rng.randint(30, 200))
        found, rejects = read(write(tmp_path / "in.csv", text.getvalue()), tmp_path, key="id")
        assert [[cell or "" for cell in row.values()] for row in found] == rows
        assert not rejects

        header, _, body = text.getvalue().encode().partition(b"\n")
        for _ in range(10):
            body = mutated(rng, body[:500]) + body[500:]
        damaged, options = write(tmp_path / "in.csv", header + b"\n" + body), {"encoding": "utf-8"}
        in_pieces = read(damaged, tmp_path, options, key="id")
        monkeypatch.setattr(chunks, "CHUNK_BYTES", 1 << 20)
        whole = read(damaged, tmp_path, options, key="id")
        assert in_pieces[0] == whole[0]
        assert sorted(map(str, in_pieces[1])) == sorted(map(str, whole[1]))


EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def nanoseconds(moment):
    return (
        (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1) * 1_000
    )


def times_of(texts, unit=None):
    found = times.read(pl.Series("t", texts), "UTC", unit)
    bad = [any(flags[i] for flags in found.faults.values()) for i in range(len(texts))]
    return [None if fault else int(time) for time, fault in zip(found.values, bad, strict=True)]


def iso_text(rng):
    zone = rng.choice([None, UTC, timezone(timedelta(minutes=rng.randint(-1439, 1439)))])
    moment = datetime(1750, 1, 1, tzinfo=zone) + timedelta(days=rng.random() * 160_000)
    precision = rng.choice(["minutes", "seconds", "milliseconds", "microseconds"])
    text = moment.isoformat(rng.choice("T "), precision)
    return rng.choice([text, text, text.replace("+00:00", "Z"), text[:10]])


def test_iso_times_are_read_as_python_reads_them():
    rng = random.Random(0)
    texts = [iso_text(rng) for _ in range(20_000)]
    assert times_of(texts) == [nanoseconds(datetime.fromisoformat(text)) for text in texts]


def test_a_damaged_time_is_refused_or_is_what_python_reads():
    rng, texts = random.Random(1), []
    for text in (iso_text(rng) for _ in range(40_000)):
        at = rng.randrange(len(text))
        swapped = text[:at] + rng.choice("0123456789-:+.Zx") + text[at + 1 :]
        texts.append(rng.choice([swapped, swapped, text[:at]]))
    accepted = 0
    for text, time in zip(texts, times_of(texts), strict=True):
        # Python lacks leap seconds and the hour 24.
        if time is not None and text[17:19] != "60" and text[11:13] != "24":
            assert time // 1_000 * 1_000 == nanoseconds(datetime.fromisoformat(text.strip())), text
            accepted += 1
    assert 5_000 < accepted < 30_000


@pytest.mark.parametrize(("unit", "digits"), [("s", 9), ("ms", 6), ("us", 3), ("ns", 0)])
def test_epoch_numbers_are_exact_in_every_spelling(unit, digits):
    rng, texts, expected = random.Random(digits), [], []
    first, last = (nanoseconds(datetime(year, 1, 2)) for year in (1980, 2199))
    for _ in range(5_000):
        step = 10 ** rng.randrange(10)
        expected.append(rng.randrange(first, last) // step * step)
        number = Decimal(expected[-1]).scaleb(-digits).normalize()
        texts.append(rng.choice([f"{number:f}", f"{number:e}", f'"{number:f}"']))
    assert times_of(texts) == expected
    assert times_of(texts, unit) == expected
    assert times_of(["5", "-5", "1e400", "20260101", "1.2.3"]) == [None] * 5
    assert times_of(["5", "-5", "1e400"], unit) == [5 * 10**digits, -5 * 10**digits, None]


def test_a_path_finds_nothing_under_a_null():
    # Polars keeps a value's bytes when it makes it null.
    values = pl.Series("a", [b'{"x":[1]}', b'{"x":[2]}', b"[3]", b"[4]"])
    rows = columns.without(values, np.array([False, True, False, True])).to_frame()
    assert json_rows.column(rows, "a.x.0").to_list() == [b"1", None, None, None]
    assert json_rows.column(rows, "a.0").to_list() == [None, None, b"3", None]


def test_a_name_that_only_a_bad_message_had_is_not_taken_for_the_next_new_one():
    texts = [b'{"a":1,"b":2,', b'{"a":3,"b":4}', b'{"a":5,"c":6,', b'{"d":7}', b'{"a":8,"c":9}']
    rows = columns.plain(json_rows.decode(*columns.buffers(pl.Series(texts))).rows)
    found = [{name: v for name, v in row.items() if v is not None} for row in rows.to_dicts()]
    assert found == [json.loads(text) for text in texts if text.endswith(b"}")]
