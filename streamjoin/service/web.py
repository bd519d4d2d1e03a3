"""/metrics, /healthz and the live page. Nothing here can change the job."""

import asyncio
import ipaddress
import json
import logging
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, ProcessCollector, exposition

from streamjoin.errors import RunError
from streamjoin.runtime.traffic import LATEST_ROWS
from streamjoin.service import keys
from streamjoin.service.addresses import Address
from streamjoin.service.health import Health
from streamjoin.service.metrics import Metrics
from streamjoin.service.observer import Observer
from streamjoin.service.overview import Overview
from streamjoin.service.peers import Peers

log = logging.getLogger("streamjoin")
# aiohttp would log a traceback for each client that does not speak HTTP.
logging.getLogger("aiohttp.server").addHandler(logging.NullHandler())

Json = dict[str, Any]

_FOLDER = Path(__file__).with_name("page")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_TYPES |= {".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_MOST_KEYS = 16


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _table(told: Sequence[Json]) -> Json:
    """The workers' rows, together."""
    kinds = {name: kind for each in told for name, kind in each["columns"]}
    return {"columns": list(kinds.items()), "rows": [row for each in told for row in each["rows"]]}


class _Site:
    def __init__(self, health: Health, observer: Observer, address: Address) -> None:
        self._health, self._observer, self._address = health, observer, address
        self._context = health.worker.context
        self.peers, self._whole = Peers(health.worker, observer.answer), Overview(self._context)
        self._files = {
            f"/{path.relative_to(_FOLDER).as_posix()}".removesuffix("index.html"): path
            for path in _FOLDER.rglob("*")
            if path.suffix in _TYPES
        }
        self._registry = CollectorRegistry()
        self._registry.register(Metrics(health))
        ProcessCollector(registry=self._registry)
        self.app = web.Application(middlewares=[self._guard])
        self.app.add_routes(
            [
                *(web.get(path, self._file) for path in self._files),
                web.get("/metrics", self._metrics),
                web.get("/healthz", self._healthz),
                web.get("/overview", self._overview),
                web.get("/keys", self._keys),
                web.get("/results", self._results),
                web.get("/rows", self._rows),
            ]
        )

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        # Check the Host header, or a web site could read the job's rows by DNS rebinding.
        private = _is_loopback(self._address.host) and request.path not in ("/metrics", "/healthz")
        if private and not _is_loopback(request.url.host):
            raise web.HTTPForbidden(text="Open this page as localhost or 127.0.0.1.\n")
        response = await handler(request)
        response.headers.update(_HEADERS)
        return response

    async def _file(self, request: web.Request) -> web.Response:
        path = self._files[request.path]
        return web.Response(text=path.read_text("utf-8"), content_type=_TYPES[path.suffix])

    async def _metrics(self, request: web.Request) -> web.Response:
        encode, kind = exposition.choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(self._registry), headers={"Content-Type": kind})

    async def _healthz(self, _: web.Request) -> web.Response:
        if problem := self._health.problem():
            return web.Response(status=503, text=f"stuck: {problem}\n")
        return web.Response(text=f"ok: {self._health.role()}\n")

    async def _ask(self, **question: Any) -> list[Json]:
        """This worker's answer, and then those of the workers that have the other tasks."""
        elsewhere = set(range(self._context.options.parallelism)) - self._health.worker.assigned
        own, others = await asyncio.gather(
            self._observer.answer(question), self.peers.ask(question, elsewhere)
        )
        return [own, *others]

    def _output(self, request: web.Request) -> str:
        if (output := request.query.get("output", "")) not in self._context.job.outputs:
            raise web.HTTPBadRequest(text="Give output=NAME, of one of the job's outputs.\n")
        return output

    async def _overview(self, _: web.Request) -> web.Response:
        whole = self._whole.of(await self._ask(about="worker"))
        return web.json_response(whole | {"refusal": self.peers.refusal})

    async def _keys(self, request: web.Request) -> web.Response:
        search = request.query.get("search", "")
        told = await self._ask(about="keys", output=self._output(request), search=search)
        return web.json_response(await asyncio.to_thread(keys.choices, told, search))

    async def _results(self, request: web.Request) -> web.Response:
        """The chosen keys' results that are newer than the page's last answer (`after`)."""
        output, wanted = self._output(request), request.query.getall("key", [])[:_MOST_KEYS]
        try:
            after = {run: int(n) for run, n in json.loads(request.query.get("after", "{}")).items()}
        except (ValueError, TypeError, AttributeError, OverflowError):
            raise web.HTTPBadRequest(text="Give after as an earlier answer had it.\n") from None
        told = await self._ask(about="results", output=output, keys=wanted, after=after)
        after |= {each["run"]: each["serial"] for each in told}
        return web.json_response(_table(told) | {"after": after})

    async def _rows(self, request: web.Request) -> web.Response:
        if (step := request.query.get("step")) not in self._context.job.names.values():
            raise web.HTTPBadRequest(text="Give step=NAME, of one of the job's steps.\n")
        told = await self._ask(about="rows", step=step)
        # Each worker's are in the order in which they left, which only one worker can keep.
        table = _table(told)
        rows = table["rows"][::-1]
        if sum(bool(each["rows"]) for each in told) > 1:
            rows.sort(key=lambda row: -row["time"])
        return web.json_response(table | {"rows": rows[:LATEST_ROWS]})


@asynccontextmanager
async def serving(
    health: Health, address: Address, observer: Observer | None = None
) -> AsyncIterator[str]:
    """Serve for the length of an `async with`, which gets the page's URL."""
    observer = observer or Observer(health)
    site = _Site(health, observer, address)
    runner = web.AppRunner(site.app, access_log=None, shutdown_timeout=1, max_line_size=1 << 20)
    async with AsyncExitStack() as stack:
        stack.enter_context(observer.watching())
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(runner, *address).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise RunError(f"cannot listen on {address}: {cause}") from None
        conversing = asyncio.create_task(site.peers.run())
        stack.push_async_callback(asyncio.wait, [conversing])
        stack.callback(conversing.cancel)
        url = f"http://{Address(address.host, runner.addresses[0][1])}/"
        log.info("The live page is at %s", url, extra={"fields": {"url": url}})
        yield url
