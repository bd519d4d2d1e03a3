import os
import uuid

import pytest

from streamjoin.kernels import signatures
from streamjoin.kernels.compiling import KERNELS
from tools.broker import LightBroker
from tools.processes import UnavailableError
from tools.servers import S3, Mosquitto, Postgres

PASSWORD = "open-sesame"


def started(broker):
    """For fixtures: `yield from started(LightBroker(...))`."""
    try:
        broker.__enter__()
    except UnavailableError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"the server cannot start here: {error}")
    try:
        yield broker
    finally:
        broker.__exit__()


@pytest.fixture(scope="session", autouse=True)
def _kernels_are_called_as_declared():
    """A call with other types than the annotations' would find no compiled kernel in a wheel."""
    yield
    if wrong := [line for kernel in KERNELS for line in signatures.mismatches(kernel)]:
        pytest.fail("Mend the annotation (Ints2D, say) or the call:\n" + "\n".join(wrong), False)


@pytest.fixture(scope="session")
def broker():
    yield from started(LightBroker(settings={"log.cleaner.backoff.ms": 1_000}))


@pytest.fixture(scope="session")
def mosquitto():
    yield from started(Mosquitto())


@pytest.fixture(scope="session")
def postgres():
    yield from started(Postgres(password=PASSWORD))


@pytest.fixture(scope="session")
def _s3():
    yield from started(S3())


@pytest.fixture
def s3(_s3, monkeypatch):
    for name, value in _s3.environment.items():
        monkeypatch.setenv(name, value)
    return _s3


@pytest.fixture
def unique():
    """A name for this test's topics and jobs, since tests share the broker."""
    return f"t{uuid.uuid4().hex[:8]}"
