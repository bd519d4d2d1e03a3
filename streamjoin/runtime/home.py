"""Where a job is stored: in a local folder, beside its topics in Kafka, or nowhere."""

from collections.abc import Collection

from streamjoin.connectors.inbox import InboxSource
from streamjoin.connectors.locations import LOCAL, TEMPORARY
from streamjoin.connectors.sink import Sink
from streamjoin.connectors.source import Source
from streamjoin.errors import JobError
from streamjoin.runtime.options import Options
from streamjoin.runtime.outbox import Outbox


def store_of(options: Options, live: Collection[Source], outputs: Collection[Sink]) -> str | None:
    """The job's store: brokers, LOCAL for `--state`, or None. `live` are its unbounded sources."""
    written = [sink.topic.brokers for sink in outputs if sink.topic]
    if options.state is not None and written:
        raise JobError(
            "a job that writes topics keeps its state in their Kafka, to commit both at once: "
            "leave out --state"
        )
    if options.state is not None:
        return LOCAL if live else None
    lasting = [s for s in live if not isinstance(s, InboxSource) or s.needs_store]
    outbox = next((sink for sink in outputs if isinstance(sink, Outbox)), None)
    if not lasting or not (written or outbox):
        return None
    read = (s.topic.brokers for s in lasting if s.topic and s.topic.brokers != TEMPORARY)
    if brokers := next(filter(None, (*written, options.brokers, *read)), None):
        return brokers
    raise JobError(
        f"to write each row to {outbox} once, the job must keep its state: give --state DIR"
    )
