"""How far a partition's time has got, when any one of its devices may have a wrong clock.

- A row claims its event time, but no more than the clock or its message's timestamp.
- Timestamps that trail every row of a fetch come from a slow clock, and are moved up to the rows.
  So is that of a row which is the latest news, and whose own time says so.
- The partition reaches a time when two devices have claimed it.
- One device is enough while no other is active: none has been heard for `idle` by the clock, or
  this one has since sent a steady `idle` of rows, and more than one upload within the lateness.
- A device is not heard while its rows are behind the watermark, or its clock stands still.
  One that is over a day behind does not break the run of one that agrees with our clock.

Steps record the watermarks that come of this, so recovery need not repeat it.
"""

from typing import NamedTuple

import numpy as np

from streamjoin.kernels.arrays import Ints
from streamjoin.kernels.compiling import kernel
from streamjoin.windows.durations import END, START

_MILLISECOND = 1_000_000
# A jump of a clock is no steady run of rows: a run takes at least this many to be long enough.
_LEAST_RUN = 4
# No time zone is this far out, so it is a clock that was never set.
_DAY = 86_400_000 * _MILLISECOND


class Sightings(NamedTuple):
    """The rows of a fetch that were not rejected."""

    positions: Ints = np.empty(0, np.int64)
    times: Ints = np.empty(0, np.int64)
    # Their messages' timestamps in milliseconds (negative if none), and a number for each device.
    stamps: Ints = np.empty(0, np.int64)
    devices: Ints = np.empty(0, np.int64)


class Devices(NamedTuple):
    # The device that is furthest ahead, and its claim.
    leader: int = 0
    lead: int = START
    # The device that sent the last rows: the highest claim of its run, and how long the run is.
    speaker: int = 0
    high: int = START
    run: int = 0
    # The clock when it was last heard, and when another was.
    heard_at: int = START
    other_at: int = START
    # The time of the last row that was not the leader's.
    trailing: int = START

    def after(
        self, rows: Sightings, now: int, idle: int, lateness: int, behind: int, *, at_end: bool
    ) -> tuple["Devices", int]:
        """Also returns the highest time that two devices have claimed.

        Rows before `behind` have been passed already, so holding the time back cannot help them.
        """
        state, fresh = np.array(self), now - idle if at_end else END
        agreed = _follow(
            rows.times,
            rows.stamps,
            rows.devices,
            state,
            now,
            fresh,
            behind,
            max(idle, lateness),
            lateness,
        )
        return Devices(*state.tolist()), agreed

    def unopposed(self, now: int, idle: int, lateness: int) -> int:
        """The highest claim that no other active device stands against."""
        if self.heard_at <= now - idle:
            return max(self.lead, self.high)
        alone = self.other_at <= now - idle or self.run >= max(idle, lateness)
        return self.high if alone else START


@kernel
def _follow(
    times: Ints,
    stamps: Ints,
    devices: Ints,
    state: Ints,
    now: int,
    fresh: int,
    behind: int,
    steady: int,
    lateness: int,
) -> int:
    leader, lead, speaker, high, run = state[0], state[1], state[2], state[3], state[4]
    heard_at, other_at, agreed, slow = state[5], state[6], START, END
    trailing, latest = state[7], now // _MILLISECOND + 1
    for row in range(len(times)):
        if stamps[row] >= 0:
            slow = min(slow, max(times[row], 0) - min(stamps[row], latest) * _MILLISECOND)
    for row in range(len(times)):
        device, claim = devices[row], min(times[row], now)
        if stamps[row] >= 0 and claim < fresh:
            claim = min(claim, min(stamps[row], latest) * _MILLISECOND + max(slow, 0))
        if device != leader:
            agreed = max(agreed, min(claim, lead))
            if claim > lead:
                leader, lead = device, claim
        elif claim > lead or claim < lead - lateness:
            # A leader whose clock is put back gives up its claim.
            lead = claim
        if times[row] < behind or (device != leader and times[row] == trailing):
            continue
        if device != leader:
            trailing = times[row]
        if device != speaker and high >= fresh and times[row] < high - _DAY:
            heard_at = other_at = now
            continue
        if device != speaker or high == START:
            speaker, high, run, other_at = device, claim, 0, heard_at
        elif claim > high:
            high, run = claim, min(run + min(claim, high + steady // _LEAST_RUN + 1) - high, steady)
        heard_at = now
    state[0], state[1], state[2], state[3], state[4] = leader, lead, speaker, high, run
    state[5], state[6], state[7] = heard_at, other_at, trailing
    return agreed
