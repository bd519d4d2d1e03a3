"""Making a join's algorithm. With three streams or more, `auto` follows the data."""

from streamjoin.operators.join.compared import NestedLoop, SortMerge
from streamjoin.operators.join.handshake import Handshake
from streamjoin.operators.join.hashed import AMJoin, MJoin
from streamjoin.operators.join.store import Algorithm, Store
from streamjoin.plan.joins import JoinPlan

_LEAST_ROWS_TO_JUDGE = 100_000


class Chooser:
    def __init__(self, plan: JoinPlan) -> None:
        self._plan, self._name = plan, plan.choice()[0]
        self._adapts = plan.algorithm == "auto" and plan.streams > 2
        self._rows_to_wait = _LEAST_ROWS_TO_JUDGE

    def algorithm(self, store: Store) -> Algorithm:
        plan = self._plan
        bands, keyed = list(plan.bands.values()), bool(plan.keys[0])
        match self._name:
            case "handshake":
                return Handshake(
                    store, bands, keyed=keyed, remedy=plan.remedy, threads=plan.threads
                )
            case "sort-merge":
                return SortMerge(store, bands, keyed=keyed)
            case "nested-loop":
                return NestedLoop(store, bands, keyed=keyed)
            case "amjoin":
                return AMJoin(store, bands)
        return MJoin(store, bands)

    def changes(self, store: Store, new_rows: int) -> bool:
        """Whether another is now better: AM-join, while most rows' keys are not in every input."""
        self._rows_to_wait -= new_rows
        if not self._adapts or self._rows_to_wait > 0:
            return False
        # Judging, and indexing anew, take as long as the store is large.
        self._rows_to_wait = max(2 * store.rows, _LEAST_ROWS_TO_JUDGE)
        before = self._name
        self._name = "amjoin" if 2 * store.held_by_all() < store.rows else "mjoin"
        return self._name != before
