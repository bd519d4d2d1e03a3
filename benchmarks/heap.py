"""Flink's peak memory at the smallest heap that keeps its speed. A JVM fills what it is given."""

import sys
from collections.abc import Iterator
from dataclasses import replace

from benchmarks import files
from benchmarks.engines import ENGINES
from benchmarks.timing import RunError, Usage
from benchmarks.workloads import Workload

HEAPS_MB = (4096, 1024, 512, 384, 256, 192)
# Single runs vary by about this much.
TOLERANCE = 1.15


def heaps_that_keep_speed(
    workload: Workload, rows: int, repeats: int
) -> Iterator[tuple[int, Usage]]:
    """Ever smaller heaps, until one fails or is slower than the largest."""
    roomy: Usage | None = None
    for heap in HEAPS_MB:
        flink = replace(ENGINES["flink"], env={"FLINK_HEAP_MB": str(heap)})
        # A JVM that is short of heap may collect garbage for ever.
        timeout = 2 * roomy.wall_seconds if roomy else 3600
        try:
            usage = files.median_run(flink, workload, rows, repeats, timeout)
        except RunError as error:
            if roomy is None:
                raise
            print(f"Flink with {heap} MiB of heap: {error}", file=sys.stderr)
            return
        roomy = roomy or usage
        if usage.wall_seconds > TOLERANCE * roomy.wall_seconds:
            print(f"Flink with {heap} MiB of heap: {usage.wall_seconds:.1f} s", file=sys.stderr)
            return
        yield heap, usage
