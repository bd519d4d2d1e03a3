"""What a file's name says of its format."""

from pathlib import Path

from streamjoin.errors import JobError
from streamjoin.formats.source import Reading

_FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json", ""], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    ".parquet": "parquet",
}
_ONLY_READ = {".avro": "avro", ".lp": "influx-line"}
# An input with such a name, as standard input is, may be in any of the formats.
_UNTELLING = ("", ".txt", ".log", ".dat")


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if is_compressed(path) else path


def suffix(path: Path) -> str:
    return uncompressed(path).suffix.lower()


def file_format(path: Path) -> str:
    if suffix(path) not in _FORMATS:
        raise JobError(f"{path}: a file's name must end in {', '.join(filter(None, _FORMATS))}")
    return _FORMATS[suffix(path)]


def input_format(path: Path, reading: Reading) -> str | None:
    """None if neither the name nor the job tells.

    A format of messages leaves a file of columns alone, which may be a table or a topic's history.
    """
    named, asked = (_FORMATS | _ONLY_READ).get(suffix(path)), reading.format
    asked = "decode" if reading.decode else asked
    if named in ("parquet", "avro") or (named == "csv" and asked != "json"):
        return named
    if asked in ("avro", "protobuf") and named and suffix(path):
        return named
    if asked == "protobuf":
        raise JobError(f"Protobuf is read from messages, and {path} is a file")
    return asked or (None if suffix(path) in _UNTELLING else named or file_format(path))
