"""Rejects that depend on other rows, as an outlier does. A correction may retract them."""

from collections.abc import Iterator, Sequence

import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, TIME, Rejects
from streamjoin.kernels.arrays import Flags
from streamjoin.operators.multiset import Multiset
from streamjoin.state.history import History, Ranges


def table(rejects: Rejects) -> pl.DataFrame:
    assert rejects.judged_at is not None and rejects.details is not None
    raw, reason = rejects.raw.cast(pl.String), pl.lit(rejects.reason)
    return rejects.judged_at.with_columns(reason=reason, details=rejects.details, raw=raw)


def differences(stored: History, changed: Ranges, made: Sequence[Rejects]) -> Iterator[Rejects]:
    """Retract and add rejects, until these keys and times have just those a replica `made`."""
    new = pl.concat(map(table, made)) if made else None
    if new is not None:
        new = new.filter(changed.hold(new[KEY], new[TIME].to_numpy()))
    texts = Multiset(pl.Series(dtype=pl.String) if new is None else new["raw"])

    def is_gone(rows: pl.DataFrame) -> Flags:
        # Those without a reason are other rejects, which are never retracted.
        reasons = rows.get_column("reason", default=columns.repeated(None, len(rows)))
        return columns.flags(reasons.is_not_null()) & ~texts.match(rows["raw"])

    if (old := stored.take(changed, is_gone)) is not None:
        yield from _rejects(old, retracts=True)
    if new is not None:
        stored.add(new := new.filter(texts.unmatched()))
        yield from _rejects(new, retracts=False)


def _rejects(rows: pl.DataFrame, *, retracts: bool) -> Iterator[Rejects]:
    for (reason,), own in rows.group_by("reason", maintain_order=True):
        yield Rejects(str(reason), None, None, own["raw"], 0, own["details"], retracts=retracts)
