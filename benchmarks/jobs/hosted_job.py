"""The two-way join for `streamjoin run`, or hosted in Faust: `hosted_job.py BROKER OUTPUT`."""

import sys
from dataclasses import replace

import streamjoin as sj

a, b = (sj.source(name, key="sensor", time="ts") for name in "ab")
job = sj.Job("join", {"out": sj.join(a, b, within="500ms")})

if __name__ == "__main__":
    import faust

    from streamjoin.faust import host

    broker, output = sys.argv[1:]
    app = faust.App(
        f"{output}-host", broker=f"kafka://{broker}", web_enabled=False, web_bind="127.0.0.1"
    )
    host(app, replace(job, name=output), outputs={"out": app.topic(output)})
    app.finalize()
    faust.Worker(app, loglevel="warning").execute_from_commandline()
