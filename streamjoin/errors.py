"""The ways in which a run ends badly. Each message is one line, meant for the user."""

from collections.abc import Iterator
from contextlib import contextmanager


class JobError(ValueError):
    """A mistake in the job or the call. The command line exits with status 2."""


class RunError(RuntimeError):
    """A job that is right could not go on. The command line exits with status 1."""


@contextmanager
def checking() -> Iterator[None]:
    """Report what the packages below us refuse as a mistake in the job."""
    try:
        yield
    except ValueError as error:
        raise JobError(str(error)) from None


class RestartError(Exception):
    """A source took its input for other than it is, and the run must start again unseen."""
