from tests import faults


def test_nothing_is_lost_or_duplicated_through_each_kind_of_fault(broker):
    """The trial has a broker of its own to kill. The fixture only skips where none can start."""
    for outcome in faults.run(faults.FAULTS, seed=1).values():
        assert outcome["expected"] > 0 == outcome["lost"] == outcome["duplicated"]
