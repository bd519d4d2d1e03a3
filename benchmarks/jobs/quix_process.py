"""The same state machine in Quix Streams: `quix_process.py BROKER OUTPUT`."""

import sys
import time
from typing import Any

from quixstreams import Application, State

broker, output = sys.argv[1:]
app = Application(
    broker_address=broker,
    consumer_group=output,
    auto_offset_reset="earliest",
    processing_guarantee="exactly-once",
    consumer_extra_config={"enable.metrics.push": False, "fetch.queue.backoff.ms": 10},
    producer_extra_config={"enable.metrics.push": False, "linger.ms": 20},
    loglevel="WARNING",
)


def count_cycles(row: dict[str, Any], state: State) -> dict[str, Any] | None:
    high = state.get("high", False)
    if not high and row["value"] > 28:
        state.set("high", True)
    elif high and row["value"] < 12:
        state.set("high", False)
        state.set("cycles", cycles := state.get("cycles", 0) + 1)
        return {"sensor": row["sensor"], "ts": row["ts"], "cycles": cycles}
    return None


events = app.dataframe(app.topic("a")).apply(count_cycles, stateful=True)
events.filter(lambda event: event is not None).to_topic(app.topic(output))
began = time.process_time()
app.run(timeout=15, collect=False)
print(time.process_time() - began)
