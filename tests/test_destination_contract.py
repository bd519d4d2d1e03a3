"""What delivery relies on of every destination, and the sink contract of the outbox before it."""

import asyncio
from contextlib import ExitStack, asynccontextmanager, suppress

import polars as pl
import pytest

import streamjoin as sj
from streamjoin.connectors.destination import Layout
from streamjoin.connectors.local.cluster import LocalWriter
from streamjoin.connectors.outage import UnavailableError
from streamjoin.connectors.places import destination
from tests.connecting import eventually, lake, passing, publish, reading, sql, subscribed, table
from tests.support import parse

FRAME = pl.DataFrame([reading(n, n) for n in range(40)])
LAYOUT = Layout(("k",), {"ts": passing().plan.outputs["out"].schema.fields["ts"].time})
KINDS = ["postgres", "delta", "s3", "files", "mqtt", "function"]
UNTRANSACTED = {"mqtt", "function"}


def each(gap=(), reason=""):
    failing = pytest.mark.xfail(strict=True, reason=reason)
    kinds = [pytest.param(kind, marks=[failing] * (kind in gap)) for kind in KINDS]
    return pytest.mark.parametrize("place", kinds, indirect=True)


class Place:
    def __init__(self, given, read):
        self.given, self._read = given, read

    def values(self):
        """Column v, less what is marked as retracted."""
        found = []
        for row in self._read():
            found.remove(row["v"]) if row.get("_retracted") else found.append(row["v"])
        return sorted(found)

    @asynccontextmanager
    async def opened(self, log="a-log-12345678"):
        """Gives the destination and its position."""
        made = destination(self.given)
        try:
            yield made, await made.open(LAYOUT, log)
        finally:
            await made.close()


@pytest.fixture
def place(request, unique, tmp_path):
    kind, found = request.param, []
    with ExitStack() as stack:
        if kind == "postgres":
            server = request.getfixturevalue("postgres")
            sql(server, "DROP TABLE IF EXISTS streamjoin_positions")
            query = f"SELECT v FROM {unique}"
            yield Place(table(server, unique), lambda: [{"v": v} for (v,) in sql(server, query)])
        elif kind in ("delta", "s3"):
            on_s3 = kind == "s3" and request.getfixturevalue("s3")
            uri = f"s3://lake/{unique}" if on_s3 else tmp_path / "t"
            yield Place(f"delta:{uri}?commit_every=0s", lambda: lake(uri).to_dicts())
        elif kind == "files":
            yield Place(
                f"{tmp_path}/t/*.jsonl?commit_every=0s",
                lambda: parse("".join(p.read_text() for p in tmp_path.glob("t/[!.]*.jsonl"))),
            )
        elif kind == "mqtt":
            server = request.getfixturevalue("mosquitto")
            found = stack.enter_context(subscribed(server, unique))

            def read():
                # The subscriber has all that came before this.
                publish(server, unique, [mark := {"mark": len(found)}])
                asyncio.run(eventually(lambda: (unique, mark) in found, True))
                return [row for _, row in found if "v" in row]

            yield Place(f"mqtt://{server.address}/{unique}", read)
        else:
            yield Place(sj.sink(lambda rows: found.extend(rows.to_dicts())), lambda: found)


async def shown(place):
    return await asyncio.to_thread(place.values)


@each()
async def test_it_shows_what_it_commits(place):
    async with place.opened() as (made, position):
        assert position is None
        for position, rows in enumerate(FRAME.iter_slices(15), 1):
            assert await made.write(rows, retracts=False) == []
            await made.commit(position)
            assert await shown(place) == list(range(min(15 * position, 40)))


@each(UNTRANSACTED, "it has no transactions")
async def test_rows_and_their_position_last_together_or_not_at_all(place):
    async with place.opened() as (made, _):
        await made.write(FRAME[:10], retracts=False)
        await made.commit(7)
        await made.write(FRAME[10:], retracts=False)
        assert await shown(place) == list(range(10))
    async with place.opened() as (_, position), place.opened("another-log") as (_, other):
        assert (position, other, await shown(place)) == (7, None, list(range(10)))


@pytest.mark.parametrize("first", [True, False], ids=["first", "later"])
@each(UNTRANSACTED, "it has no transactions")
async def test_a_worker_that_was_replaced_cannot_commit_the_same_rows(place, first):
    if not first:
        async with place.opened() as (made, _):
            await made.write(FRAME[:1], retracts=False)
            await made.commit(1)
    rows = FRAME if first else FRAME[1:]
    async with place.opened() as (old, _), place.opened() as (new, _):
        await new.write(rows, retracts=False)
        await new.commit(3)
        with suppress(UnavailableError):
            await old.write(rows[:20], retracts=False)
            await old.commit(2)
    assert await shown(place) == list(range(40))


@each(["files"], "it is given only final rows")
async def test_a_retraction_undoes_a_row_committed_or_not(place):
    async with place.opened() as (made, _):
        await made.write(FRAME[:20], retracts=False)
        await made.commit(1)
        await made.write(FRAME[20:], retracts=False)
        await made.write(FRAME[10:30], retracts=True)
        await made.write(FRAME[15], retracts=False)
        await made.commit(2)
    assert await shown(place) == [*range(10), 15, *range(30, 40)]


@each()
async def test_it_gets_only_what_the_job_commits_and_then_all_of_that(
    place, mosquitto, unique, tmp_path, monkeypatch
):
    commit, source = LocalWriter.commit, f"mqtt://{mosquitto.address}/in/{unique}"
    options = {"inputs": {"in": source}, "outputs": {"out": place.given}, "catch_up": True}

    async def run():
        await passing().serve(state=tmp_path / "state", **options)

    async def fail(self, *arguments):
        stored = await self._cluster.extents("j.out.outbox")
        if stored[0].stable_end < stored[0].end:
            await asyncio.sleep(0.1)
            raise sj.RunError("a crash")
        await commit(self, *arguments)

    await run()
    publish(mosquitto, f"in/{unique}", FRAME.to_dicts())
    with monkeypatch.context() as patch, pytest.raises(sj.RunError, match="a crash"):
        patch.setattr(LocalWriter, "commit", fail)
        await run()
    assert await shown(place) == []
    for _ in range(2):
        await run()
        assert await shown(place) == list(range(40))
