"""One process's part in a job: it runs the tasks that its group gives it, or stands by."""

import asyncio
import hashlib
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from streamjoin.connectors.base import (
    FencedError,
    InterruptionError,
    LostInputError,
    Membership,
    TransactionTimeoutError,
    Writer,
)
from streamjoin.errors import JobError, RestartError, RunError
from streamjoin.runtime import retractions
from streamjoin.runtime.agents import Agents
from streamjoin.runtime.backfill import first_partitions
from streamjoin.runtime.binding import Until
from streamjoin.runtime.bridges import Bridges
from streamjoin.runtime.checkpointer import Checkpointer
from streamjoin.runtime.claim import claim
from streamjoin.runtime.committer import Committer
from streamjoin.runtime.context import Context
from streamjoin.runtime.journal import read_record
from streamjoin.runtime.record import (
    check_record,
    needs_layout,
    update_record,
    version,
)
from streamjoin.runtime.recovery import check_ended, load, recover, reload_tables
from streamjoin.runtime.rescale import lay_out
from streamjoin.runtime.stats import Counts, log
from streamjoin.runtime.step_size import LongStepError, StepSize
from streamjoin.runtime.store import Store, open_transaction
from streamjoin.runtime.task import Task

_RETRY_SECONDS = 0.2
# How long a task that is told to stop may take over its snapshot. Without one, it recovers.
_GRACE_SECONDS = 20
# The same for a task that stores nothing, and only has to write the results that it holds.
_SHORT_GRACE_SECONDS = 3
# Steps that call a function of the user's, which may have effects that must not be repeated.
_CALLING = ("map_batches", "map_rows", "apply")


class _Started(NamedTuple):
    task: Task
    writer: Writer | None
    checkpointer: Checkpointer | None = None
    # Whether the task differs from what its journal would give.
    changed: bool = False


@asynccontextmanager
async def _checkpointer(task: Task, store: Store) -> AsyncIterator[Checkpointer]:
    own = Checkpointer(task, store)
    try:
        yield own
    except LostInputError:
        # A worker that wakes from a pause may ask for what its successor has already cleared.
        if await own.journal.overtaken():
            raise FencedError("another worker has taken over") from None
        raise
    finally:
        await own.close()


def _owner(context: Context) -> str:
    """The transactional id's owner for a run that stores nothing: a digest of its files and topics.

    So a rerun on the same files fences a killed run, and no other run does.
    """
    places = [each.source.address() for each in context.binding.inputs.values()]
    if not all(places):
        return context.worker
    topics = [sink.topic.name for sink in context.binding.sinks if sink.topic]
    return hashlib.sha256(repr((places, topics)).encode()).hexdigest()[:16]


def _restore_sigint() -> None:
    """Leave Ctrl-C to the program's handler alone, so that it can stop the job cleanly.

    Importing Polars adds a hook to the handler then in place, which aborts any running query.
    """
    # Only the main thread may set a handler, and only one that Python knows.
    with suppress(ValueError, TypeError):
        signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))


class Worker:
    def __init__(self, context: Context) -> None:
        self.context = context
        # The tasks that have recovered and are at work.
        self.working: dict[int, Agents] = {}
        self._running: dict[int, asyncio.Task[bool]] = {}
        self._stopping, self._is_outdated = asyncio.Event(), False
        self._store: Store | None = None
        self._made_the_job = False
        self._calls = any(node.kind in _CALLING for node in context.job.names)
        # Whether its sources and sinks are open.
        self.opened = False

    @property
    def assigned(self) -> set[int]:
        """Its tasks, whether they are at work or still recovering."""
        return set(self._running)

    @property
    def store(self) -> Store | None:
        """The job's store, once it is open. None for a job that stores nothing."""
        return self._store

    def stop(self) -> None:
        """Have `run` return soon, with all that it has done committed and nothing emitted early."""
        self._stopping.set()

    async def run(self) -> None:
        context, until = self.context, self.context.binding.until
        _restore_sigint()
        async with AsyncExitStack() as stack:
            stopped = asyncio.create_task(self._stopping.wait())
            stack.callback(stopped.cancel)
            opening = asyncio.create_task(self._open(stack))
            try:
                await asyncio.wait([opening, stopped], return_when="FIRST_COMPLETED")
            finally:
                opening.cancel()
                await asyncio.wait([opening])
            finished = False
            if not opening.cancelled():
                finished = await self._work(opening.result(), stopped, stack)
                await self._bridges.finish(stopped)
            if not (finished or context.binding.resumable or until is Until.STOPPED):
                raise RunError("stopped before the end of the input")
        counts = context.stats.counts
        if until is Until.END and counts.rejects.total() * 2 > counts.rows_in.total() > 0:
            raise RunError(f"more than half the rows were rejected: {context.stats.summary()}")

    async def _open(self, stack: AsyncExitStack) -> Membership | None:
        context, binding = self.context, self.context.binding
        record = None
        if binding.resumable and binding.home:
            # First, since inputs are bound under the names that their positions are stored by.
            await context.clusters.open(binding.home, stack)
            record = await read_record(context.clusters[binding.home], context.job.name)
            context.adopt(record, opened=False)
            binding = context.binding
        binding.introduce(context.job.name)
        await binding.open(stack, repeatable=not (self._calls or context.stats.listeners))
        await retractions.check_inputs(context, record)
        self._bridges = Bridges(context, record, stack)
        self.opened = True
        if not (binding.resumable and binding.home):
            return None
        options = context.options
        store = Store(context.clusters[binding.home], context.job.name, options.exactly_once)
        record = await claim(store.cluster, store.job)
        await check_record(context, record, tell=True)
        await retractions.open_places(context, record, stack)
        await store.create(options.parallelism)
        self._store = store
        return await stack.enter_async_context(
            store.membership(options.parallelism, context.worker, version(context, record))
        )

    async def _work(
        self, member: Membership | None, stopped: asyncio.Task[bool], stack: AsyncExitStack
    ) -> bool:
        """Keep the assigned tasks running. Returns whether they all came to their end."""
        assigned = member.changed if member else asyncio.Event()
        lost = asyncio.create_task(member.failure() if member else asyncio.Event().wait())
        done: set[int] = set()
        mine, bridges = set() if member else {0}, self._bridges
        exhausted = asyncio.create_task(bridges.exhausted(self.working, self.stop))
        try:
            if not member:
                await bridges.lead(True)
            while not stopped.done():
                if member and assigned.is_set():
                    assigned.clear()
                    mine = set(member.tasks)
                    log.info(
                        "%s: %s",
                        self.context.job.name,
                        f"running tasks {sorted(mine)}" if mine else "standing by",
                    )
                    await self._end_tasks(self._running.keys() - mine)
                    await bridges.lead(0 in mine)
                if self._is_outdated:
                    await self._reopen(stack)
                if mine and mine <= done:
                    return True
                for index in mine - done - self._running.keys():
                    self._running[index] = asyncio.create_task(self._supervise(index, member))
                waiting = asyncio.create_task(assigned.wait())
                events: list[asyncio.Future[Any]] = [stopped, lost, bridges.failure, waiting]
                events += self._running.values()
                try:
                    await asyncio.wait(events, return_when="FIRST_COMPLETED")
                finally:
                    waiting.cancel()
                for failure in (lost, bridges.failure):
                    if failure.done():
                        failure.result()
                for index in [index for index, task in self._running.items() if task.done()]:
                    if self._running.pop(index).result():
                        done.add(index)
                    else:
                        mine -= {index}
                        done.clear()
            await bridges.release()
            return await self._end_tasks(set(self._running))
        except JobError:
            await self._cancel_tasks()
            await self._forget_mistake()
            raise
        finally:
            lost.cancel()
            exhausted.cancel()
            await self._cancel_tasks()

    def _ask_to_reopen(self, member: Membership | None) -> None:
        assert member
        self._is_outdated = True
        member.changed.set()

    async def _reopen(self, stack: AsyncExitStack) -> None:
        """Open the job again with an input's new retractions, which may make outputs retract."""
        assert self._store
        await self._end_tasks(set(self._running))
        self._is_outdated = False
        context, record = self.context, await self._store.record()
        await context.binding.add_retractions()
        await retractions.check_inputs(context, record)
        await retractions.open_places(context, record, stack)

    async def _end_tasks(self, indexes: set[int]) -> bool:
        """Returns whether they had all come to their end anyway."""
        ending = [self._running[index] for index in indexes]
        for index in indexes:
            if index in self.working:
                self.working[index].stop()
            else:
                self._running[index].cancel()
        if ending:
            grace = _GRACE_SECONDS if self._store else _SHORT_GRACE_SECONDS
            if (await asyncio.wait(ending, timeout=grace))[1] and not self._store:
                log.warning("Stopping with results unwritten, after waiting %d s for them", grace)
        for index in indexes:
            task = self._running.pop(index)
            task.cancel()
            await asyncio.wait([task])
        results = [not task.cancelled() and task.result() for task in ending]
        return bool(results) and all(results)

    async def _cancel_tasks(self) -> None:
        running, self._running = self._running.values(), {}
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)

    async def _forget_mistake(self) -> None:
        """Forget a job that failed on a mistake before any result, so the mended one starts."""
        if self._store and self._made_the_job and not self.context.stats.counts.rows_out.total():
            writer = await self._store.transaction(0)
            with suppress(InterruptionError):
                await self._store.write_record(writer, None)
                await writer.commit()
            await writer.close()

    async def _supervise(self, index: int, member: Membership | None) -> bool:
        """Run a task, again after each interruption. Returns whether it came to its end."""
        size = StepSize(cautious=self._calls)
        while True:
            agents = None
            try:
                async with AsyncExitStack() as stack:
                    task, writer, own, changed = await (
                        self._resume(index, stack) if member else self._start(stack)
                    )
                    committer = Committer(task, writer, own, member, size.held_bytes)
                    agents = Agents(task, committer, size, partial(self._ask_to_reopen, member))
                    self.working[index] = agents
                    await agents.run(snapshot_first=changed)
                    return agents.task.done
            except (RestartError, JobError):
                # A column that seems to be missing may come later in a provisional source.
                if not self.context.binding.provisional:
                    raise
                if self._stopping.is_set():
                    return False
                self.working.pop(index, None)
                self.context.stats.counts = Counts()
                await self.context.binding.restart()
                continue
            except InterruptionError as error:
                if not member:
                    raise RunError(f"Kafka did not take the results: {error}") from None
                if agents and agents.stopping:
                    return False
                if isinstance(error, TransactionTimeoutError):
                    self.context.stats.set_back(index, str(error))
                if isinstance(error, FencedError):
                    log.warning("Task %d was fenced: %s", index, error)
                    member.resign(index)
                    return False
                if isinstance(error, LongStepError):
                    if size.held_bytes > self.context.budget.limit:
                        raise RunError(
                            f"{error}, and they do not fit in --max-state: allow more, or make "
                            "fewer results of one row"
                        ) from None
                    size.overran()
                log.warning("Task %d goes back to its last commit: %s", index, error)
                self.context.stats.set_back(index, str(error))
            finally:
                self.working.pop(index, None)
                if member:
                    self.context.stats.tasks.pop(index, None)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _start(self, stack: AsyncExitStack) -> _Started:
        """The one task of a job that stores nothing."""
        context, options = self.context, self.context.options
        task, writer = Task(context, context.plan_for(None)), None
        if home := context.binding.home:
            writer = await open_transaction(
                context.clusters[home], task.plan.name, _owner(context), atomic=options.exactly_once
            )
            stack.push_async_callback(writer.close)
        for name in context.binding.inputs:
            for feed, partitions in (await first_partitions(context, name)).items():
                for number, partition in partitions.items():
                    task.feeds[feed].place(number, partition)
        return _Started(task, writer)

    async def _resume(self, index: int, stack: AsyncExitStack) -> _Started:
        context, store, count = self.context, self._store, self.context.options.parallelism
        assert store
        while not (record := await store.record()) or needs_layout(context, record):
            if index:
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._made_the_job |= await lay_out(context, store)
        await check_record(context, record)
        task = Task(context, context.plan_for(record), index, count, store)
        # Fence first, so that the journal that we then read is final.
        writer = await store.transaction(index)
        stack.push_async_callback(writer.close)
        own = await stack.enter_async_context(_checkpointer(task, store))
        history = await load(store.job, own.journal)
        changed = await recover(task, history, own.segments)
        changed |= reload_tables(task)
        if task.coordinator.summary.ended:
            await check_ended(task, history)
        if not index:
            await update_record(context, store, writer, record)
        return _Started(task, writer, own, changed)
