"""How far a destination is behind the job."""

import time
from dataclasses import dataclass

from streamjoin.connectors.outage import Outage


@dataclass
class DeliveryStatus(Outage):
    # Rows and retractions: delivered by this run, and committed but not yet delivered.
    rows: int = 0
    waiting: int = 0
    # When the oldest of those that wait was written, in epoch seconds.
    oldest: float | None = None

    @property
    def lag_seconds(self) -> float:
        return 0.0 if self.oldest is None else max(time.time() - self.oldest, 0.0)
