"""Calls on pipes, which may never return."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_Result = TypeVar("_Result")


async def abandonable(call: Callable[..., _Result], *arguments: Any) -> _Result:
    """As `asyncio.to_thread`, but once this is cancelled, the process may exit without it."""
    result: Future[_Result] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(call(*arguments))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)


def unbuffered(stream: Any) -> Any:
    """The stream without its buffer.

    A thread stuck on a buffered one holds a lock that exiting needs.
    """
    return getattr(stream, "raw", stream)
