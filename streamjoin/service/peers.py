"""Asking a job's other workers what they see, through the topic `<job>.live-page`.

Workers may not be able to reach each other, but they all reach the job's store. The topic is made
when a page first needs it, and is written only while one is open. Nothing that goes wrong here
stops the job.
"""

import asyncio
import json
import secrets
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import AsyncExitStack, suppress
from typing import Any

from streamjoin.connectors.base import NO_STOP, Cluster, InterruptionError, messages_of
from streamjoin.errors import RunError
from streamjoin.runtime import parts
from streamjoin.runtime.journal import page_topic
from streamjoin.runtime.stats import log
from streamjoin.runtime.worker import Worker

Json = dict[str, Any]

_TOPIC_CONFIG = {"cleanup.policy": "delete", "retention.ms": "600000"}
_ANSWER_SECONDS, _RETRY_SECONDS, _REFUSED_SECONDS = 2, 1, 60
_SECONDS_BETWEEN_TRIMS = 60
_MESSAGES_IN_HAND = 32


class Peers:
    def __init__(self, worker: Worker, answer: Callable[[Json], Awaitable[Json]]) -> None:
        """An `answer` names the `tasks` that it speaks for."""
        self._worker, self._answer = worker, answer
        self._name = secrets.token_hex(8)
        self._topic = page_topic(worker.context.job.name)
        self._outbox: asyncio.Queue[Json] = asyncio.Queue(_MESSAGES_IN_HAND)
        # By a question's id: the answers so far.
        self._answers: dict[str, asyncio.Queue[Json]] = {}
        self._is_wanted = self._is_listening = False
        self._trim_due, self._trim_before = 0.0, 0
        # Why the topic cannot be used, if Kafka has refused.
        self.refusal: str | None = None

    async def ask(self, question: Json, tasks: Collection[int]) -> list[Json]:
        """Ask the other workers, and wait until those with these tasks answer or time runs out."""
        self._is_wanted |= bool(tasks)
        if not (tasks and self._is_listening) or self._cluster.outage():
            return []
        name, missing, answers = secrets.token_hex(8), set(tasks), []
        self._answers[name] = asyncio.Queue()
        self._post({"id": name, "question": question, "from": self._name})
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_ANSWER_SECONDS):
                    while missing:
                        answers.append(await self._answers[name].get())
                        missing -= set(answers[-1]["tasks"])
        finally:
            del self._answers[name]
        return answers

    def _post(self, message: Json) -> None:
        with suppress(asyncio.QueueFull):
            self._outbox.put_nowait(message)

    @property
    def _cluster(self) -> Cluster:
        assert self._worker.store
        return self._worker.store.cluster

    async def run(self) -> None:
        """Answer other workers' questions and collect their answers, until cancelled."""
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            try:
                if self._worker.store and await self._has_topic():
                    await self._converse()
            except* InterruptionError:
                pass
            except* RunError as errors:
                # Retry once without a pause: a reader whose offsets were deleted fails like this
                # too.
                before, self.refusal = self.refusal, str(errors.exceptions[0])
                await asyncio.sleep(_REFUSED_SECONDS if before else 0)

    async def _has_topic(self) -> bool:
        context, is_wanted = self._worker.context, self._is_wanted
        self._is_wanted = False
        if await self._cluster.extents(self._topic):
            return True
        owners = (await self._cluster.group(context.job.name)).owners if is_wanted else {}
        if not owners.keys() - self._worker.assigned:
            return False
        return bool(await self._cluster.create(self._topic, 1, _TOPIC_CONFIG))

    async def _converse(self) -> None:
        async with AsyncExitStack() as stack:
            reader = parts.JoiningReader(await self._cluster.reader(self._topic, keys=True))
            stack.push_async_callback(reader.close)
            position = (await self._cluster.extents(self._topic))[0].end
            stack.callback(setattr, self, "_is_listening", False)
            helpers = await stack.enter_async_context(asyncio.TaskGroup())
            helpers.create_task(self._send())
            self._is_listening = True
            while True:
                fetch = await reader.fetch({0: (position, NO_STOP)}, _RETRY_SECONDS)
                position = fetch.marks[0].next if fetch.marks else position
                for message in messages_of(fetch):
                    if question := self._hear(message.value):
                        helpers.create_task(self._reply(question))
                if self._answers and time.monotonic() > self._trim_due:
                    helpers.create_task(self._trim(position))

    def _hear(self, value: bytes | None) -> Json | None:
        """Take a message from the topic. Returns it if it is a question that we must answer."""
        with suppress(ValueError, TypeError, KeyError):
            message: Json = json.loads(value or b"")
            self.refusal = None
            if "answer" in message:
                self._answers[message["id"]].put_nowait(message["answer"])
            elif message["from"] != self._name and self._worker.assigned:
                return message
        return None

    async def _reply(self, message: Json) -> None:
        try:
            self._post({"id": message["id"], "answer": await self._answer(message["question"])})
        # It may run another version of the job, or of streamjoin.
        except Exception as error:
            log.debug("A question from another worker has no answer: %r", error)

    async def _send(self) -> None:
        message = await self._outbox.get()
        writer = await self._cluster.writer(None)
        try:
            while True:
                envelope = 0, message["id"], json.dumps(message).encode()
                await parts.send(self._cluster, writer, self._topic, [envelope])
                await writer.flush()
                message = await self._outbox.get()
        finally:
            await writer.close()

    async def _trim(self, position: int) -> None:
        """Delete old messages ourselves: Kafka's retention skips the segment being written."""
        before, self._trim_before = self._trim_before, position
        self._trim_due = time.monotonic() + _SECONDS_BETWEEN_TRIMS
        if before:
            await self._cluster.delete_before(self._topic, 0, before)
