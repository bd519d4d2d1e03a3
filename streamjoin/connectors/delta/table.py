"""Finding a Delta table, and telling the errors that may pass from those that will not."""

import os
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import pyarrow as pa
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError, TableNotFoundError

from streamjoin.connectors.outage import RefusedError, UnavailableError
from streamjoin.connectors.urls import Url
from streamjoin.errors import JobError

# The description of a table that we made, and may change.
OURS = "Made by streamjoin"
# The partition column. It takes the second name if the rows have the first.
DAYS = ("day", "_day")
_REFUSAL = re.compile(
    "Forbidden|Unauthorized|AccessDenied|InvalidAccessKeyId|SignatureDoesNotMatch|NoSuchBucket|"
    "Permission denied|Not a directory|File exists|Read-only file system"
)


class Location:
    def __init__(self, url: Url) -> None:
        scheme, is_remote, _ = url.path.partition("://")
        if is_remote and scheme not in ("s3", "s3a"):
            raise JobError(f"a Delta table is at a path or at s3://BUCKET/PATH, not {scheme}://")
        self.folder = None if is_remote else Path(url.path).expanduser().resolve()
        self.uri = str(self.folder or url.path.rstrip("/"))
        self.options: dict[str, str] = {}
        if is_remote:
            # Few retries in the library: the delivery waits out an outage itself, and logs it.
            self.options = {"max_retries": "1", "retry_timeout": "10s"}
            endpoints = (os.environ.get(name, "") for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT"))
            if any(each.startswith("http://") for each in endpoints):
                self.options["allow_http"] = "true"

    def identity(self) -> Hashable:
        return "delta", self.uri

    def load(self, version: int | None = None) -> DeltaTable | None:
        if self.folder and not (self.folder / "_delta_log").exists():
            return None
        try:
            return DeltaTable(self.uri, version, storage_options=self.options)
        except TableNotFoundError:
            return None
        except DeltaError as error:
            # On S3 a missing folder just lists as empty, so this error means that the bucket is
            # missing.
            if not self.folder and re.search(r"not found: \S*_delta_log/?$", str(error).strip()):
                raise RefusedError("there is no such bucket") from None
            raise


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (OSError, DeltaError, pa.ArrowException) as error:
        text = re.sub(r"\x1b\[[\d;]*m|↳", "", str(error))
        # A server's answer may repeat the request's credentials.
        code = re.search(r"<Code>(\w+)</Code>", text)
        cause = f"S3 answers {code[1]}" if code else " ".join(text.partition("<")[0].split())
        raise (RefusedError if _REFUSAL.search(text) else UnavailableError)(cause) from None


def schema_of(table: DeltaTable) -> pl.Schema:
    return pl.DataFrame(pa.Table.from_batches([], pa.schema(table.schema().to_arrow()))).schema


def day_column(table: DeltaTable) -> str | None:
    """The name of the table's partition column, if it is partitioned by day as ours are."""
    names = table.metadata().partition_columns
    is_ours = len(names) == 1 and names[0] in DAYS and schema_of(table)[names[0]] == pl.Date
    return names[0] if is_ours else None
