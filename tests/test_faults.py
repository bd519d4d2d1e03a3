from tests import faults


def test_nothing_is_lost_or_duplicated_through_each_kind_of_fault(broker):
    """The trial has a broker of its own to kill. The fixture only skips where none can start."""
    report = faults.run(faults.FAULTS, seed=1)
    assert report["pairs"]["retracted"] and report["windows"]["retracted"]
    for outcome in report.values():
        assert outcome["expected"] > 0 == outcome["lost"] == outcome["duplicated"]
