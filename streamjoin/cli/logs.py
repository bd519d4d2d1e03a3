"""The log on standard error: plain lines, or a JSON object a line."""

import json
import logging
import sys
from datetime import UTC, datetime

log = logging.getLogger("streamjoin")


class _ToStandardError(logging.Handler):
    """Looks `sys.stderr` up each time, since a progress display takes it over."""

    def emit(self, record: logging.LogRecord) -> None:
        # In one write, so that the lines of several workers do not mix.
        print(self.format(record) + "\n", end="", file=sys.stderr, flush=True)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname.lower(), "pid": record.process}
        entry |= {"message": record.getMessage()} | about | getattr(record, "fields", {})
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


_handler = _ToStandardError()
# What every JSON line says, once it is known.
about: dict[str, str] = {}


def start() -> None:
    log.addHandler(_handler)
    log.setLevel(logging.INFO)
    log.propagate = False


def use_json() -> None:
    _handler.setFormatter(_Json())
    # Whatever else warns, in a user's function say, must not break the lines of JSON.
    logging.captureWarnings(True)
    for name in ("py.warnings", "asyncio"):
        logging.getLogger(name).addHandler(_handler)


def is_json() -> bool:
    return isinstance(_handler.formatter, _Json)
