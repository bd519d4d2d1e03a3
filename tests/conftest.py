import os
import uuid

import pytest

from tools.broker import Broker, UnavailableError


def started(broker):
    """For fixtures: `yield from started(Broker(...))`."""
    try:
        broker.__enter__()
    except UnavailableError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"no Kafka broker can start here: {error}")
    yield broker
    broker.__exit__()


@pytest.fixture(scope="session")
def broker():
    yield from started(Broker(settings={"log.cleaner.backoff.ms": 100}))


@pytest.fixture
def unique():
    """A name for this test's topics and jobs, since tests share the broker."""
    return f"t{uuid.uuid4().hex[:8]}"
