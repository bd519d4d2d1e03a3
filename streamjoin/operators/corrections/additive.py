"""An inner join in a time window, to whose results a late row can only add.

So it keeps no history of them. A replica is given the stored rows that the late ones may meet,
and then the late ones: what it makes of those is new.
"""

from collections import deque

from streamjoin.data.batch import Batch, Rejects
from streamjoin.operators.base import Output
from streamjoin.operators.corrections.operator import Corrected
from streamjoin.operators.corrections.rows import only
from streamjoin.state.history import Ranges


class AdditiveJoin(Corrected):
    def _noting(self, output: Output) -> Output:
        return output

    def _take_late(self, port: int, batch: Batch) -> Output:
        replay, history = self._replay, self._inputs[port]
        keys = history.keys(batch)
        self.late_rows += len(batch)
        for changed, needed, _ in replay.pieces(Ranges.around(keys, batch.time, batch.time + 1)):
            late = only(batch, changed.hold(keys, batch.time))
            again = replay.holding(needed)
            for each in again.process(port, late):
                # Only an input row has an origin.
                self.late_rows -= len(each) * (isinstance(each, Rejects) and bool(each.origin))
                yield each
            deque(again.advance_all(self.watermark), 0)
            replay.adopt(again, changed)
        self._record(port, batch)
