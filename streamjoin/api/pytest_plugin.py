"""The fixture `streamjoin_topics`. Every pytest run loads this, so it imports nothing heavy."""

from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

import pytest

import streamjoin as sj

if TYPE_CHECKING:
    from streamjoin.windows.durations import Duration


class Topics:
    """A synchronous version of `sj.MemoryTopics`."""

    def __init__(self, topics: "sj.MemoryTopics") -> None:
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        self._topics = topics
        # On a thread of its own, so that it does not matter whether the test has an event loop.
        self._thread, self._runner = ThreadPoolExecutor(1), asyncio.Runner()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self._thread)
            stack.callback(lambda: self._thread.submit(self._runner.close).result())
            self._run(self._topics.__aenter__())
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        with self._cleanup:
            self._run(self._topics.__aexit__(*failure))

    def _run(self, work: Coroutine[Any, Any, Any]) -> None:
        self._thread.submit(self._runner.run, work).result()

    def send(self, topic: str, rows: Any, **options: Any) -> None:
        self._run(self._topics.send(topic, rows, **options))

    def advance(self, duration: "Duration") -> None:
        self._run(self._topics.advance(duration))

    def restart(self, job: "sj.Job | None" = None, **options: Any) -> None:
        self._run(self._topics.restart(job, **options))

    def rows(self, topic: str) -> list[dict[str, Any]]:
        return self._topics.rows(topic)

    def rejects(self) -> list[dict[str, Any]]:
        return self._topics.rejects()


@pytest.fixture
def streamjoin_topics() -> Iterator[Callable[..., Topics]]:
    """Call it as you would `sj.in_memory`. The job runs until the end of the test."""
    with ExitStack() as stack:
        yield lambda job, **options: stack.enter_context(Topics(sj.in_memory(job, **options)))
