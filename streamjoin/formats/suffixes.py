"""What a file's name says of its format."""

from pathlib import Path

from streamjoin.errors import JobError

_FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json", ""], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    ".parquet": "parquet",
}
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


def input_format(path: Path) -> str | None:
    """None if the name does not tell."""
    return None if suffix(path) in _UNTELLING else file_format(path)
