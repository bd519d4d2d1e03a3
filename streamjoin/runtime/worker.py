"""One process's part in a job: it runs the tasks that its group gives it, or stands by."""

import asyncio
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from streamjoin.connectors.base import FencedError, InterruptionError, LostInputError, Membership
from streamjoin.errors import JobError, RunError, WrongGuessError
from streamjoin.runtime import exchange, journal
from streamjoin.runtime.agents import Agents
from streamjoin.runtime.committer import Committer
from streamjoin.runtime.context import Context
from streamjoin.runtime.journal import Journal
from streamjoin.runtime.recovery import check_ended, recover, reload_files
from streamjoin.runtime.rescale import check_unchanged, lay_out, writer_of
from streamjoin.runtime.stats import log
from streamjoin.runtime.task import Task
from streamjoin.windows.durations import START

_RETRY_SECONDS = 0.2
# How long a task that is told to stop may take over its snapshot. Without one, it recovers.
_GRACE_SECONDS = 20


@asynccontextmanager
async def _journal(context: Context, index: int) -> AsyncIterator[Journal]:
    own = Journal(context.home, context.job.name, index)
    try:
        yield own
    except LostInputError:
        # A worker that wakes from a pause may ask for what its successor has already cleared.
        if await own.overtaken():
            raise FencedError("another worker has taken over") from None
        raise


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
        self._stopping = asyncio.Event()
        self._made_the_job = False

    @property
    def assigned(self) -> set[int]:
        """Its tasks, whether they are at work or still recovering."""
        return set(self._running)

    def stop(self) -> None:
        """Have `run` return soon, with all that it has done committed and nothing emitted early."""
        self._stopping.set()

    async def run(self) -> None:
        context = self.context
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
            finished = not opening.cancelled() and await self._work(opening.result(), stopped)
            if finished or context.binding.live or context.binding.resumable:
                await context.finish()
            else:
                raise RunError("stopped before the end of the input")
        counts = context.stats.counts
        if context.binding.ending and counts.rejects.total() * 2 > counts.rows_in.total() > 0:
            raise RunError(f"more than half the rows were rejected: {context.stats.summary()}")

    async def _open(self, stack: AsyncExitStack) -> Membership | None:
        context = self.context
        await context.open(stack)
        if not context.binding.resumable:
            return None
        home, name, count = context.home, context.job.name, context.options.parallelism
        check_unchanged(context, await journal.read_record(home, name))
        await home.create(journal.state_topic(name), count + 1, journal.STATE_TOPIC_CONFIG)
        await home.grow(journal.state_topic(name), count + 1)
        if count > 1:
            await home.create(exchange.exchange_topic(name), count, exchange.EXCHANGE_TOPIC_CONFIG)
            await home.grow(exchange.exchange_topic(name), count)
        return await stack.enter_async_context(
            home.membership(name, journal.state_topic(name), count, context.worker)
        )

    async def _work(self, member: Membership | None, stopped: asyncio.Task[bool]) -> bool:
        """Keep the assigned tasks running. Returns whether they all came to their end."""
        assigned = member.changed if member else asyncio.Event()
        lost = asyncio.create_task(member.failure() if member else asyncio.Event().wait())
        done: set[int] = set()
        mine = set() if member else {0}
        try:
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
                if mine and mine <= done:
                    return True
                for index in mine - done - self._running.keys():
                    self._running[index] = asyncio.create_task(self._supervise(index, member))
                waiting = asyncio.create_task(assigned.wait())
                await asyncio.wait(
                    [stopped, lost, waiting, *self._running.values()], return_when="FIRST_COMPLETED"
                )
                waiting.cancel()
                if lost.done():
                    lost.result()
                for index in [index for index, task in self._running.items() if task.done()]:
                    if self._running.pop(index).result():
                        done.add(index)
                    else:
                        mine -= {index}
                        done.clear()
            await self._end_tasks(set(self._running))
        except JobError:
            await self._cancel_tasks()
            await self._forget_mistake()
            raise
        finally:
            lost.cancel()
            await self._cancel_tasks()
        return False

    async def _end_tasks(self, indexes: set[int]) -> None:
        ending = [self._running[index] for index in indexes]
        for index in indexes:
            if index in self.working:
                self.working[index].stop()
            else:
                self._running[index].cancel()
        if ending:
            await asyncio.wait(ending, timeout=_GRACE_SECONDS)
        for index in indexes:
            task = self._running.pop(index)
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled():
                task.result()

    async def _cancel_tasks(self) -> None:
        running, self._running = self._running.values(), {}
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)

    async def _forget_mistake(self) -> None:
        """A wrong call that made no result must not stand in the way of the right one."""
        if self._made_the_job and not self.context.stats.counts.rows_out.total():
            writer = await writer_of(self.context, 0)
            with suppress(InterruptionError):
                await journal.write_record(writer, self.context.job.name, None)
                await writer.commit()
            await writer.close()

    async def _supervise(self, index: int, member: Membership | None) -> bool:
        """Run a task, again after each interruption. Returns whether it came to its end."""
        while True:
            agents = None
            try:
                async with AsyncExitStack() as stack:
                    agents, changed = await self._start(index, member, stack)
                    self.working[index] = agents
                    await agents.run(snapshot_first=changed)
                    return agents.task.done
            except (WrongGuessError, JobError):
                # A column that seems to be missing may come later in the file.
                if not self.context.guessing:
                    raise
                if self._stopping.is_set():
                    return False
                self.working.pop(index, None)
                await self.context.start_again()
                continue
            except InterruptionError as error:
                if not member:
                    raise RunError(f"Kafka did not take the results: {error}") from None
                if agents and agents.stopping:
                    return False
                if isinstance(error, FencedError):
                    log.warning("Task %d was fenced: %s", index, error)
                    member.resign(index)
                    return False
                log.warning("Task %d goes back to its last commit: %s", index, error)
                self.context.stats.set_back(index, str(error))
            finally:
                self.working.pop(index, None)
                if member:
                    self.context.stats.tasks.pop(index, None)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _start(
        self, index: int, member: Membership | None, stack: AsyncExitStack
    ) -> tuple[Agents, bool]:
        context = self.context
        task = Task(context, index, context.options.parallelism)
        if not member:
            writer = None
            if context.binding.home:
                writer = await writer_of(context, context.worker)
                stack.push_async_callback(writer.close)
            for feed in context.decoders:
                for partition, start in (await context.starts(feed)).items():
                    task.place(feed, partition, start, START)
            return Agents(task, Committer(task, writer, None, None)), False
        while (
            not (record := await journal.read_record(context.home, context.job.name))
            or record["tasks"] != task.count
        ):
            if index:
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._made_the_job |= await lay_out(context)
        check_unchanged(context, record)
        # Fence first, so that the journal that we then read is final.
        writer = await writer_of(context, index)
        stack.push_async_callback(writer.close)
        own = await stack.enter_async_context(_journal(context, index))
        changed = await recover(task, own)
        changed |= reload_files(task)
        if task.summary.ended:
            await check_ended(task)
        return Agents(task, Committer(task, writer, own, member)), changed
