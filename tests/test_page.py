"""The live page, in a real browser."""

import asyncio
import os
import random
import re
import shutil
import signal
import subprocess
import threading
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import numba
import polars as pl
import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

import streamjoin as sj
from streamjoin.service.addresses import address
from streamjoin.service.health import Health
from streamjoin.service.observer import Observer
from streamjoin.service.web import serving
from tests import browsing
from tests.serving import ended, get, metric, paired, two_ports, until
from tests.support import T, admin, cli, create_topic, produce, spawn
from tools.processes import free_port

pytestmark = pytest.mark.asyncio(loop_scope="module")

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)
MARKUP = "<script>document.title = 'run'</script><img src=x>"
expect.set_options(timeout=30_000)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=browsing.OFFLINE)
        yield browser
        await browser.close()


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser):
    page, errors, asked = await browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: asked.append(request.url))
    # The page only warns of a question that fails, and so of a fault in showing its answer.
    faults = re.compile(r"TypeError: (?!Failed to fetch)|RangeError|ReferenceError|answered 500")
    page.on("console", lambda said: faults.search(said.text) and errors.append(said.text))
    await page.add_init_script(browsing.HURRY)
    yield page
    await page.close()
    assert not errors and all(url.startswith("http://127.0.0.1:") for url in asked)


@asynccontextmanager
async def shown(page, job, port=0, **options):
    """Rates go by the topics' clock. Given a port, the page is left to find the job by itself."""
    async with sj.in_memory(job, now=NOON, **options) as topics:
        health = Health(topics.worker)
        observer = Observer(health, lambda: topics.cluster.now() / 1e9)
        async with serving(health, address(port), observer) as url:
            if not port:
                await page.goto(url)
            yield topics


def row(room, second, value=0, **more):
    return {"room": room, "ts": T + second * 1000, "value": value, **more}


def source(name="a", **options):
    return sj.source(name, key="room", time="ts", **options)


def passing(**options):
    return sj.Job("passing", {"out": source(**options)})


def cells(page, table, column):
    return page.locator(f"#{table} tr td:nth-child({column})")


def box(page, title):
    return page.locator(".node").filter(has=page.get_by_text(title, exact=True))


def figure(page, name):
    return page.locator("#figures > div", has_text=name).locator("dd")


async def test_the_page_follows_a_job_and_shows_markup_as_text(page):
    async with shown(page, paired("pairs", idle="1h"), partitions={"b": 2}) as topics:
        await expect(page.locator("#chart")).to_have_text("No results yet.")
        await expect(page.locator(".node b")).to_have_text(["a", "b", "join", "out"])
        await topics.send("a", [row(MARKUP, 0, 10, **{MARKUP: MARKUP}), MARKUP])
        await topics.send("b", [row("hall", 0)])
        for _ in range(2):
            await topics.advance("11s")
        await expect(page.locator("#notices")).to_contain_text('a has "<script>')
        holder = page.locator("#partitions tr", has_text="holds the watermark").locator("td")
        await expect(holder).to_contain_text(["b", "1", "none yet"])
        await expect(page.locator("#rejects code")).to_have_text(MARKUP)

        await topics.send("a", [row("hall", 0, 1234.5, constructor=1)])
        await topics.send("b", [row(MARKUP, 0)])
        await topics.advance("3s")
        await expect(page.locator(".notice")).to_have_count(0)
        await expect(figure(page, "Rows in").last).to_have_text("5 in all")
        await expect(page.locator("#latest tr", has_text="hall")).to_contain_text("1,234.5")
        await page.get_by_label("Keys").fill("script")
        await page.get_by_role("option", name=MARKUP).click()
        await expect(cells(page, "latest", 1)).to_have_text([MARKUP])
        await expect(page.locator(".chip")).to_have_text([MARKUP])
        await page.locator(".u-over").hover()
        await expect(page.locator("#hover")).to_contain_text(MARKUP)
        await box(page, "a").click()
        await expect(page.locator("#step th")).to_contain_text([MARKUP, "constructor"])
        assert await page.title() == "pairs · streamjoin"
        assert await page.locator("main img, main script").count() == 0
    await expect(page.get_by_role("status")).to_have_text("no answer")


async def test_keys_are_found_exactly_and_the_choice_outlasts_a_restart(page):
    port, keys = free_port(), page.get_by_label("Keys")
    followed, options = cells(page, "latest", 1), page.locator("#options li")
    async with shown(page, passing(), port) as topics:
        await page.goto(f"http://127.0.0.1:{port}/")
        # Rooms 2 and 50 fall silent.
        readings = ((room, second) for second in range(0, 100, 10) for room in range(1, 201))
        await topics.send(
            "a", [row(r, s, other=r) for r, s in readings if r not in (2, 50) or s < 30]
        )
        await expect(page.locator("#key-count")).to_have_text("8 of 200")
        await expect(followed).to_have_text(["1", *"3456789"])
        await keys.fill("5")
        fives = [str(room) for room in range(1, 201) if "5" in str(room) and room != 50]
        await expect(options).to_have_text([*fives, "50none since 2026-01-01 00:00"])
        await keys.press("Enter")
        await expect(followed).to_have_text(["5"])
        await keys.fill("2")
        await keys.press("Enter")
        await expect(followed).to_have_text(["2", "5"])
        await keys.fill("15")
        await page.get_by_role("option", name="115").click()
        await page.get_by_label("Column").select_option("other")
        await page.get_by_label("Remove 2").click()
        await expect(page.locator("#key-count")).to_have_text("2 of 200")
        assert page.url.endswith("?column=other&key=5&key=115")
    async with shown(page, passing(), port) as topics:
        await topics.send("a", [row(room, 0, other=-room) for room in range(1, 151)])
        await expect(page.locator("#key-count")).to_have_text("2 of 150")
        await expect(cells(page, "latest", 4)).to_have_text(["-5", "-115"])
        await expect(page.get_by_label("Column")).to_have_value("other")
        await page.get_by_role("button", name="Clear").click()
        await expect(followed).to_have_text([*"12345678"])


async def test_producers_that_stop_are_named_and_set_off_the_suggested_alert(page):
    job = sj.Job("minutes", {"out": source().reduce("1m", n=sj.count())}, timezone="Asia/Tokyo")
    async with shown(page, job) as topics:
        for second in range(5):
            await topics.advance("1s")
            await topics.send("a", [row("lab", second)])
        await expect(page.get_by_role("status")).to_have_text("running")
        # At first the window waits for the watermark, and later it has been written.
        for pause, results in (("12s", 0), ("5m", 1)):
            await topics.advance(pause)
            await expect(figure(page, "Rows out").last).to_have_text(f"{results} in all")
            await expect(page.locator(".notice")).to_have_text(
                ["No input: no rows since 2026-01-01 21:00:05 from a: check the producers"]
            )
            await expect(page.get_by_role("status")).to_have_text("no input")
            _, text = await asyncio.to_thread(get, f"{page.url}metrics")
            assert metric(text, "no_output") - metric(text, "no_output", cause="window") == 1
        await topics.send("a", [row("lab", 400)])
        await topics.advance("3s")
        await expect(page.get_by_role("status")).to_have_text("running")


async def test_the_page_says_that_kernels_are_compiling(page):
    """A real compilation, which is held up while it finds a function's types."""
    freed = threading.Event()

    def slow():
        raise NotImplementedError

    @numba.extending.overload(slow)
    def _():
        freed.wait(60)
        return lambda: 1

    async with shown(page, passing()):
        compiling = asyncio.create_task(asyncio.to_thread(numba.njit(lambda: slow())))
        try:
            await expect(page.get_by_role("status")).to_have_text("compiling")
            await expect(page.locator(".notice")).to_contain_text("Compiling kernels")
        finally:
            freed.set()
        assert await compiling == 1
        await expect(page.get_by_role("status")).to_have_text("running")


async def test_the_graph_shows_its_own_edges_and_all_of_each_box_at_any_width(page):
    warm = source("temperature").filter((pl.col("value") > 20) & (pl.col("unit") == "C"))
    joined = sj.join(warm, source("humidity"), source("pressure"), within="2s")
    means = joined.reduce("30m", slide="10m", warmth=sj.mean("temperature_value"))
    async with shown(page, sj.Job("three", {"means": means, "all": joined})):
        await expect(box(page, "filter")).to_contain_text('(value > 20) & (unit == "C")')
        await expect(box(page, "join")).to_contain_text("within 2s")
        await expect(box(page, "reduce")).to_contain_text(re.compile("slide 10m.*rows/s.*state"))
        flows = "temperature filter, filter join, humidity join, pressure join, join reduce, "
        flows += "reduce means, join all"
        for width in (390, 800, 1280):
            await page.set_viewport_size({"width": width, "height": 800})
            await page.evaluate("() => new Promise(requestAnimationFrame)")
            edges = await page.evaluate(browsing.EDGES)
            assert sorted(map(" ".join, edges)) == sorted(flows.split(", "))
            assert await page.evaluate(browsing.CLIPPED) == []
            assert await page.evaluate("() => document.documentElement.scrollWidth") <= width


async def test_the_chart_has_whole_labels_gaps_values_and_the_plans_types(page):
    def reading(second):
        counted = {"bytes_total": 1_800_000_000 + second, "id": 9_007_199_254_740_993}
        return row("lab", second, 101_325 + second / 100, zip="01234", **counted)

    await page.add_init_script(browsing.NOTE_LABELS)
    async with shown(page, passing(columns={"zip": str})) as topics:
        await topics.send("a", [reading(second) for second in (0, 10, 20, 30, 70, 80, 90, 100)])
        await expect(page.locator("#column option")).to_have_count(3)
        names = await page.locator("#latest th").all_text_contents()
        values = await page.locator("#latest td").all_text_contents()
        assert dict(zip(names, values, strict=True)) == {
            "room": "lab",
            "ts": "2026-01-01 00:01:40",
            "value": "101,326",
            "zip": "01234",
            "bytes_total": "1,800,000,100",
            "id": "9,007,199,254,740,993",
        }
        for column, label, value in (
            ("value", "101,325.2", "101,325.3"),
            ("bytes_total", "1,800,000,020", "1,800,000,030"),
        ):
            await page.get_by_label("Column").select_option(column)
            await page.wait_for_function(f"() => {label!r} in labels")
            area = await page.locator(".u-over").bounding_box()
            await page.locator(".u-over").hover(position={"x": area["width"] * 0.31, "y": 50})
            await expect(page.locator("#hover td")).to_have_text(["lab", value, "00:00:30"])
        assert all((await page.evaluate("() => labels")).values())
        inked = await page.evaluate(browsing.INKED, [0.15, 0.25, 0.35, 0.5, 0.65, 0.75])
        assert inked == [True, True, False, False, False, True]


async def test_rejects_are_counted_by_reason_and_all_text_has_contrast(page):
    async with shown(page, passing()) as topics:
        await topics.send("a", [row("lab", 0), {"ts": T}, row("lab", 86_400)])
        for n in range(30):
            await topics.send("a", [f"{{{n}"] * 2)
        reasons = page.locator(".reject > p")
        await expect(reasons).to_have_count(3)
        await expect(reasons.first).to_contain_text("not JSON60 ·")
        await expect(page.locator(".reject", has_text="no key")).to_contain_text(str(T))
        await expect(reasons.filter(has_text="future")).to_contain_text("future1 ·")
        await expect(page.get_by_role("status")).to_have_text("running")
        await page.get_by_label("Keys").click()
        await page.get_by_role("option", name="lab").click()
        await page.evaluate(
            """() => document.querySelector("header").append(...["good", "warn", "bad", "info"].map(
                (tone) => Object.assign(document.createElement("i"),
                    { className: `pill ${tone}`, textContent: tone })))"""
        )
        for scheme in ("light", "dark"):
            await page.emulate_media(color_scheme=scheme)
            texts = await page.evaluate(browsing.COLOURS)
            assert "running" in [text for text, *_ in texts]
            assert [text for text, *both in texts if browsing.contrast(*both) < 4.5] == []


async def test_a_steady_rate_is_shown_steadily(page):
    chance, rate = random.Random(3), figure(page, "Rows in").first
    async with shown(page, passing()) as topics:
        for second in range(12):
            # Twenty rows a second, a little late, and looked at somewhere between two bursts.
            late, look = chance.randrange(1, 40), chance.randrange(1, 900)
            await topics.advance(f"{late}ms")
            await topics.send("a", [row("lab", second)] * 20)
            await topics.advance(f"{look}ms")
            await expect(figure(page, "Rows in").last).to_have_text(f"{20 * second + 20} in all")
            assert not second or 19 <= float((await rate.inner_text())[:-2]) <= 21
            await topics.advance(f"{1000 - late - look}ms")
        await topics.advance("4s")
        await expect(rate).to_have_text("0/s")


async def test_corrections_and_the_latest_rows_of_any_step(page):
    kept = source().filter(pl.col("value") > 0)
    job = sj.Job("sums", {"out": kept.reduce("1m", total=sj.sum("value"))}, correct_for="2h")
    async with shown(page, job) as topics:
        await topics.send("a", [row("lab", n, n % 2 * n) for n in range(50)] + [row("lab", 150)])
        await expect(cells(page, "latest", 3)).to_have_text([f"{sum(range(1, 50, 2))}"])
        await box(page, "filter").click()
        await expect(cells(page, "step", 3)).to_have_text([str(n) for n in range(49, 10, -2)])
        await topics.send("a", [row("lab", 5, 75)])
        await expect(cells(page, "step", 3).first).to_have_text("75")
        await expect(cells(page, "latest", 3)).to_have_text(["700"])
        await expect(figure(page, "Retracted")).to_have_text(["1", "horizon of 2 h"])
        await expect(cells(page, "state", 4)).to_have_text(["1"])
        await expect(page.locator("#advice")).to_contain_text("upsert by room, window_start")
        await box(page, "reduce").press("Enter")
        await page.reload()
        await expect(cells(page, "step", 4)).to_have_text(["700", "625", "625"])
        await expect(cells(page, "step", 5)).to_have_text(["", "retracted", ""])
        await page.get_by_role("button", name="Close").click()
        await expect(page.locator("#step")).to_be_hidden()


async def test_state_on_disk_is_shown(page):
    async with shown(page, paired("pairs", idle="1h", correct_for="0"), max_state=1e6) as topics:
        await expect(figure(page, "State").last).to_have_text("all in memory")
        wide = pl.DataFrame({"room": range(30_000)}).with_columns(ts=T, value=1.5)
        await topics.send("a", wide)
        _, text = await asyncio.to_thread(get, f"{page.url}metrics")
        spilled = metric(text, "spilled_bytes", operator="join")
        # A row's key, time and value take 8 bytes each at the least.
        assert spilled > 20_000 * 24
        await expect(cells(page, "state", 3)).to_have_text([f"{round(spilled / 1e6, 1):g} MB"])
        await expect(figure(page, "State").last).to_contain_text("MB on disk")


async def test_a_destination_that_is_down_is_named_and_its_lag_is_shown(page):
    is_back, taken = threading.Event(), []

    def takes(rows):
        if not is_back.is_set():
            raise OSError("no answer from postgresql://me:hush@db/plant")
        taken.extend(rows["value"])

    async with shown(page, passing(), outputs={"out": sj.sink(takes)}) as topics:
        try:
            await topics.send("a", [row("lab", n, n) for n in range(3)])
            await expect(cells(page, "outputs", 4)).to_have_text(re.compile(r"3 rows, [\d.]+ s"))
            await expect(page.get_by_role("status")).to_have_text("waiting")
            await expect(page.locator(".notice")).to_contain_text(["no answer from postgresql://"])
            assert "hush" not in await page.content()
        finally:
            is_back.set()
        await expect(cells(page, "outputs", 4)).to_have_text("none")
        await expect(page.get_by_role("status")).to_have_text("running")
        assert taken == [0, 1, 2]


async def test_each_workers_page_shows_the_whole_job_and_an_outage(page, broker, unique):
    port, rooms = two_ports(), range(1, 21)
    inputs = [f"{name}={create_topic(broker, unique + name)}" for name in "ab"]
    call = ["join", *inputs, "--key", "room", "--time", "ts", "--within", "2s", "--http", port]
    call += ["-o", f"kafka://{broker.address}/{unique}", "--workers", 2]
    urls = [f"http://127.0.0.1:{port + n}/" for n in (0, 1)]
    with ended(spawn(*call)) as workers:
        try:
            await until(lambda: all(metric(get(f"{u}metrics")[1], "tasks") == 1 for u in urls), 120)
            assert f"{unique}.live-page" not in admin(broker).list_topics(timeout=30).topics
            produce(broker, f"{unique}a", [*(row(room, 0, room) for room in rooms), b"{"])
            produce(broker, f"{unique}b", [*(row(room, 0, -room) for room in rooms), {"ts": T}])
            await until(lambda: all(metric(get(f"{u}metrics")[1], "rows_out_total") for u in urls))
            for url in urls:
                await page.goto(url)
                await expect(page.locator("#key-count")).to_have_text("8 of 20")
                await expect(cells(page, "latest", 4)).to_have_text([*"12345678"])
                await expect(figure(page, "Rows in").last).to_have_text("42 in all")
                await expect(figure(page, "Rows out").last).to_have_text("20 in all")
                await expect(cells(page, "partitions", 1)).to_have_text(["a", "b"])
                await expect(page.get_by_text("holds the watermark")).to_have_count(1)
                await expect(page.locator("#rejects code")).to_have_count(2)
                for name in ("a", "b", "join"):
                    await box(page, name).click()
                    await expect(page.locator("#step-name")).to_have_text(f"Latest rows of {name}")
                    await expect(cells(page, "step", 1)).to_have_count(20)
                await expect(page.locator("#worker")).to_contain_text("and 1 other worker")
            broker.process.send_signal(signal.SIGSTOP)
            try:
                await expect(page.get_by_role("status")).to_have_text("waiting for Kafka")
                await expect(page.locator(".notice").first).to_contain_text(broker.address)
                await expect(figure(page, "Rows in").last).to_have_text("42 in all")
                assert (await asyncio.to_thread(get, f"{url}healthz"))[0] == 200
            finally:
                broker.process.send_signal(signal.SIGCONT)
            await expect(page.locator("#worker")).to_contain_text("and 1 other worker")
            await expect(page.locator("#notices")).not_to_contain_text("Kafka")
        finally:
            workers.send_signal(signal.SIGINT)
            assert workers.wait(60) == 0
    cli("reset", unique, "--brokers", broker.address, "--yes")
    assert f"{unique}.live-page" not in admin(broker).list_topics(timeout=30).topics


async def test_the_live_demo_runs_until_stopped(page):
    port = free_port()
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with ended(spawn("demo", "--live", "--http", port, **streams)) as demo:
        await until(lambda: get(f"http://127.0.0.1:{port}/healthz")[0], 90)
        await page.set_viewport_size({"width": 380, "height": 700})
        await page.goto(f"http://127.0.0.1:{port}/")
        await expect(page.locator("#key-count")).to_have_text("6 of 6")
        await expect(box(page, "join")).to_contain_text(re.compile(r"[1-9][\d.]*K\srows/s"))
        await page.get_by_label("Output").select_option("so_far")
        await expect(page.locator("#column option")).to_have_text(["pairs", "warmth"])
        await expect(page.locator("#rejects")).to_contain_text("not JSON")
        assert await page.evaluate("() => document.documentElement.scrollWidth") <= 380
        demo.send_signal(signal.SIGINT)
        assert "rows in" in demo.communicate(timeout=60)[1] and demo.returncode == 0
