"""/metrics, /healthz and the live page. Nothing here can change the job."""

import ipaddress
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, ProcessCollector, exposition

from streamjoin.data.batch import Batch
from streamjoin.errors import RunError
from streamjoin.service.addresses import Address
from streamjoin.service.health import Health
from streamjoin.service.metrics import Metrics
from streamjoin.service.overview import overview
from streamjoin.service.recent import Recent

log = logging.getLogger("streamjoin")
# A client that does not speak HTTP is no event in the life of the job.
logging.getLogger("aiohttp.server").addHandler(logging.NullHandler())

_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
    **{
        f"/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("page", "graph", "results", "text")
    },
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class _Site:
    def __init__(self, health: Health, address: Address) -> None:
        self._health, self._address = health, address
        self._recent = {name: Recent() for name in health.worker.context.job.outputs}
        self._registry = CollectorRegistry()
        self._registry.register(Metrics(health))
        ProcessCollector(registry=self._registry)
        self.app = web.Application(middlewares=[self._guard])
        self.app.add_routes(
            [
                *(web.get(path, self._file) for path in _FILES),
                web.get("/metrics", self._metrics),
                web.get("/healthz", self._healthz),
                web.get("/overview", self._overview),
                web.get("/results", self._results),
            ]
        )

    async def remember(self, output: str, batch: Batch) -> None:
        self._recent[output].add(batch)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        # Or a site that points its own name at 127.0.0.1 could read the job's rows.
        private = _is_loopback(self._address.host) and request.path not in ("/metrics", "/healthz")
        if private and not _is_loopback(request.url.host):
            raise web.HTTPForbidden(text="Open this page as localhost or 127.0.0.1.\n")
        response = await handler(request)
        response.headers.update(_HEADERS)
        return response

    async def _file(self, request: web.Request) -> web.Response:
        name, kind = _FILES[request.path]
        text = files("streamjoin.service").joinpath("page", name).read_text("utf-8")
        return web.Response(text=text, content_type=kind)

    async def _metrics(self, request: web.Request) -> web.Response:
        encode, kind = exposition.choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(self._registry), headers={"Content-Type": kind})

    async def _healthz(self, _: web.Request) -> web.Response:
        if problem := self._health.problem():
            return web.Response(status=503, text=f"stuck: {problem}\n")
        return web.Response(text=f"ok: {self._health.role()}\n")

    async def _overview(self, _: web.Request) -> web.Response:
        return web.json_response(overview(self._health))

    async def _results(self, request: web.Request) -> web.Response:
        query = request.query
        try:
            recent, after = self._recent[query["output"]], int(query.get("after", 0))
        except (KeyError, ValueError):
            raise web.HTTPBadRequest(text="Give output=NAME and after=NUMBER.\n") from None
        return web.json_response(
            recent.since(after, query.getall("key", []), query.get("search", ""))
        )


@asynccontextmanager
async def serving(health: Health, address: Address) -> AsyncIterator[str]:
    """Gives the page's URL."""
    site, listeners = _Site(health, address), health.worker.context.stats.listeners
    runner = web.AppRunner(site.app, access_log=None, shutdown_timeout=1, max_line_size=1 << 20)
    await runner.setup()
    listeners.append(site.remember)
    try:
        try:
            await web.TCPSite(runner, *address).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise RunError(f"cannot listen on {address}: {cause}") from None
        url = f"http://{Address(address.host, runner.addresses[0][1])}/"
        log.info("The live page is at %s", url, extra={"fields": {"url": url}})
        yield url
    finally:
        listeners.remove(site.remember)
        await runner.cleanup()
