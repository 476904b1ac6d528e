import pytest

from tests.transports.gpu import emulated


@pytest.fixture
def probe():
    """The stand-in's counters. It must have no objection, and nothing may stay mapped or pinned."""
    probe = emulated.probe()
    probe.violation, probe.launches, probe.most_blocks, probe.pins_made = b"", 0, 0, 0
    probe.largest_pin, probe.pages_absent_at_pin = 0, 0
    before = probe.mappings, probe.pins
    yield probe
    assert (probe.violation, probe.mappings, probe.pins) == (b"", *before)
