"""Giving rows their key."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace

from streamjoin.data.batch import Batch, Rejects
from streamjoin.data.keys import KeyText
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Flags


def keyed(
    batch: Batch, names: Sequence[str], key_text: KeyText, faults: Mapping[str, Flags] = {}
) -> Generator[Rejects, None, Batch]:
    """Rows with other `faults` go in the same pass, since each pass copies the batch."""
    key = key_text([json_rows.column(batch.rows, name) for name in names]) if names else None
    if key is not None and key.has_nulls():
        faults = {**faults, f"no key: {', '.join(names)}": key.is_null().to_numpy()}
    return (yield from replace(batch, key=key).without(faults))
