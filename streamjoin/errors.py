"""The ways in which a run ends badly. Each message is one line, meant for the user."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real

# Also matches `mqtt:/user:password@host`: a typo, or `Path`, may have dropped a slash.
_PASSWORD = re.compile(
    r"((?::/+|\b(?:mqtts?|postgres(?:ql)?):)[^\s:/]*:)\S*(?=@)|(password=)[^&\s']+"
)


def without_passwords(text: str) -> str:
    return _PASSWORD.sub(r"\1\2***", text)


class _ShownError(Exception):
    def __init__(self, message: str) -> None:
        """Passwords are removed, since a message may quote an address that the user gave."""
        super().__init__(without_passwords(message))


class JobError(_ShownError, ValueError):
    """A mistake in the job or the call. The command line exits with status 2."""


class NoColumnError(JobError):
    """An input turned out to lack a column that the job names."""

    def __init__(self, message: str, column: str) -> None:
        super().__init__(message)
        self.column = column


class RunError(_ShownError, RuntimeError):
    """A job that is right could not go on. The command line exits with status 1."""


def is_number(given: object) -> bool:
    """For checking an option, before it is compared with anything."""
    return isinstance(given, Real) and not isinstance(given, bool)


@contextmanager
def checking() -> Iterator[None]:
    """Turn the errors that lower layers raise for a bad argument into `JobError`."""
    try:
        yield
    except ValueError as error:
        raise JobError(str(error)) from None


class RestartError(Exception):
    """A source guessed wrong about its input, such as that a file is in order.

    The run starts again, before any of its output is visible.
    """
