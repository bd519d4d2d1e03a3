"""The live page, in a real browser."""

import os
import re
import shutil
import signal
import subprocess
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import pytest
from playwright.async_api import async_playwright, expect

import streamjoin as sj
from streamjoin.service.addresses import address
from streamjoin.service.health import Health
from streamjoin.service.web import serving
from tests.serving import ended, get, paired, until
from tests.support import T, spawn
from tools.broker import free_port

OFFLINE = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
OFFLINE += ["--disable-background-networking", "--disable-component-update"]
NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)
MARKUP = "<script>document.title = 'run'</script><img src=x>"
expect.set_options(timeout=30_000)


@pytest.fixture
async def page():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page, errors, asked = await browser.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: asked.append(request.url))
        yield page
        await browser.close()
    assert not errors and all(url.startswith("http://127.0.0.1:") for url in asked)


@asynccontextmanager
async def shown(page, job, **options):
    async with (
        sj.in_memory(job, now=NOON, **options) as topics,
        serving(Health(topics.worker), address(0)) as url,
    ):
        await page.goto(url)
        yield topics


async def test_the_page_follows_a_job_and_shows_markup_as_text(page):
    def row(room, second, value=0):
        return {"room": room, "ts": T + second * 1000, "value": value, MARKUP: 1}

    async with shown(page, paired("pairs", idle="1h"), partitions={"b": 2}) as topics:
        await expect(page.locator("#chart")).to_have_text("No results yet.")
        await expect(page.locator(".node b")).to_have_text(["a", "b", "join", "out"])
        await topics.send("a", [row(MARKUP, 0, 10), MARKUP])
        await topics.send("b", [row("hall", 0)])
        for _ in range(2):
            await topics.advance("11s")
        await expect(page.locator(".notice")).to_contain_text('a has "<script>')
        holder = page.locator("#partitions tr", has_text="holds the watermark").locator("td")
        await expect(holder).to_contain_text(["b", "1", "no rows yet"])
        await expect(page.locator("#rejects code")).to_have_text(MARKUP)

        await topics.send("a", [row(MARKUP, 10, 30), row(MARKUP, 20, 20), row("hall", 0, 1234.5)])
        await topics.send("b", [row(MARKUP, second) for second in (0, 10, 20)])
        await topics.advance("3s")
        await expect(page.locator("#chart polyline")).to_have_count(2)
        await expect(page.locator(".notice")).to_have_count(0)
        await expect(page.locator("#figures")).to_contain_text("9 in all")
        await expect(page.locator("#latest tr", has_text="hall")).to_contain_text("1,234.5")
        await page.get_by_label("Keys").fill("script")
        await expect(page.locator("#chart polyline")).to_have_text([MARKUP])
        points = (await page.locator("#chart polyline").get_attribute("points")).split()
        low, high, middle = (float(point.split(",")[1]) for point in points)
        assert high < low and middle == pytest.approx((low + high) / 2)
        assert await page.title() == "pairs · streamjoin"
        assert await page.locator("main img, main script").count() == 0
    await expect(page.get_by_role("status")).to_have_text("no answer")


async def test_the_live_demo_runs_until_stopped(page):
    port = free_port()
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with ended(spawn("demo", "--live", "--http", port, **streams)) as demo:
        await until(lambda: get(f"http://127.0.0.1:{port}/healthz")[0], 90)
        await page.set_viewport_size({"width": 380, "height": 700})
        await page.goto(f"http://127.0.0.1:{port}/")
        await expect(page.locator("#chart polyline")).to_have_count(6)
        await expect(page.locator(".node", has_text="join")).to_contain_text(
            re.compile(r"[1-9][\d.]*K rows/s")
        )
        await page.get_by_label("Output").select_option("so_far")
        await expect(page.locator("#column option")).to_have_text(["pairs", "warmth"])
        await expect(page.locator("#rejects")).to_contain_text("not JSON")
        assert await page.evaluate("() => document.documentElement.scrollWidth") <= 380
        demo.send_signal(signal.SIGINT)
        assert "rows in" in demo.communicate(timeout=60)[1] and demo.returncode == 0
