import random

import pytest

from tests.conftest import started
from tests.connector_faults import FAULTS, KEEPING, run
from tools.servers import Mosquitto

# Each kill costs a start of the worker, so the two stores share the kinds of fault.
IN_KAFKA = ["in the table", "acknowledged"]


@pytest.fixture
def keeping():
    yield from started(Mosquitto(lines=KEEPING))


def test_stored_in_a_folder_it_survives_faults(keeping, postgres, s3):
    faults = [each for each in FAULTS if each not in IN_KAFKA]
    assert run(random.Random(1).sample(faults, len(faults)), 1, keeping, postgres, s3)


def test_stored_in_kafka_it_survives_too(keeping, postgres, s3, broker):
    assert run(IN_KAFKA, 2, keeping, postgres, s3, broker.address)
