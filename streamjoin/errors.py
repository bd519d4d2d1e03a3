"""The ways in which a run ends badly. Each message is one line, meant for the user."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real


class JobError(ValueError):
    """A mistake in the job or the call. The command line exits with status 2."""


class RunError(RuntimeError):
    """A job that is right could not go on. The command line exits with status 1."""


def is_number(given: object) -> bool:
    """For checking an option, before it is compared with anything."""
    return isinstance(given, Real) and not isinstance(given, bool)


@contextmanager
def checking() -> Iterator[None]:
    """Report what the packages below us refuse as a mistake in the job."""
    try:
        yield
    except ValueError as error:
        raise JobError(str(error)) from None


class RestartError(Exception):
    """A source took its input for other than it is, and the run must start again unseen."""
