"""Outputs that the user's own code takes."""

from collections.abc import Callable

import polars as pl

from streamjoin.connectors.destination import Destination
from streamjoin.connectors.function import FunctionDestination
from streamjoin.errors import JobError


def sink(function: Callable[[pl.DataFrame], object]) -> Destination:
    """A place for an output, as in `job.run(outputs={"alarms": sj.sink(notify)})`.

    The function, which may be `async`, gets each committed batch as a DataFrame, at least once and
    in order. If it raises, it gets the batch again, and the job waits. Retractions come in batches
    of their own, which have the column `_retracted`.
    """
    if not callable(function):
        raise JobError(f"sink takes a function, not {function!r}")
    return FunctionDestination(function)
