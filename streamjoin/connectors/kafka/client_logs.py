"""aiokafka logs each failed attempt as an error. We say once what matters."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_ours = ContextVar("ours", default=False)


@contextmanager
def quietly() -> Iterator[None]:
    """Clients made in here log only at the debug level. A host application's own are left alone."""
    token = _ours.set(True)
    try:
        yield
    finally:
        _ours.reset(token)


def _passes(record: logging.LogRecord) -> bool:
    # At the debug level it logs every request, the one with the password among them.
    if any(type(each).__name__.startswith("SaslAuth") for each in record.args or ()):
        return False
    return not _ours.get() or logging.getLogger(record.name).isEnabledFor(logging.DEBUG)


def install() -> None:
    """To be called once aiokafka is imported, since a filter does not reach a logger's children."""
    logging.getLogger("aiokafka").addHandler(logging.NullHandler())
    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] == "aiokafka":
            logging.getLogger(name).addFilter(_passes)
