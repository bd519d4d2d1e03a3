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
    """None if neither the name nor the job tells."""
    if suffix(path) in _ONLY_READ or suffix(path) == ".parquet":
        named = _ONLY_READ.get(suffix(path), "parquet")
        if named != "influx-line" and (reading.decode or reading.format not in (None, named)):
            raise JobError(f"{path} is {named}, so it has no other format")
        return reading.format or named
    if reading.format == "protobuf":
        raise JobError(f"Protobuf is read from messages, and {path} is a file")
    if reading.format or reading.decode:
        return reading.format or "decode"
    return None if suffix(path) in _UNTELLING else file_format(path)
