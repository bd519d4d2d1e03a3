import random

import pytest

from tests.conftest import started
from tests.connector_faults import FAULTS, KEEPING, run
from tools.servers import Mosquitto


@pytest.fixture
def keeping():
    yield from started(Mosquitto(lines=KEEPING))


def test_stored_in_a_folder_it_survives_every_kind_of_fault(keeping, postgres, s3):
    assert run(random.Random(1).sample(FAULTS, len(FAULTS)), 1, keeping, postgres, s3)


def test_stored_in_kafka_it_survives_too(keeping, postgres, s3, broker):
    assert run(["in the table", "acknowledged"], 2, keeping, postgres, s3, broker.address)
