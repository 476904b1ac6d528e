"""Processes of different releases work together, because the wire only gains optional fields."""

import json

import msgpack
import pytest

from kvfabric.control.frames import decode
from kvfabric.control.routing import Cancel
from tests.release.wire import RECORD, wire

RELEASED = json.loads(RECORD.read_text())
NOW = wire()


def test_the_version_stays():
    assert NOW["version"] == RELEASED["version"]


@pytest.mark.parametrize("name", RELEASED["records"])
def test_a_record_has_only_gained_optional_fields(name):
    then, now = dict(RELEASED["records"][name]), dict(NOW["records"][name])
    fields, fields_now = then.pop("properties", {}), dict(now.pop("properties", {}))
    if name == "Manage":  # A worker drops a new action as it does a new message: see below.
        assert set(fields["action"]["enum"]) <= set(fields_now["action"]["enum"])
        fields_now["action"] = fields["action"]
    assert fields.items() <= fields_now.items()
    assert then == now


def test_a_later_releases_field_is_ignored():
    frame = msgpack.packb([3, {"type": "Cancel", "job": "j", "of_next_year": [1]}])
    assert decode(frame) == [Cancel("j")]


def test_a_later_releases_message_does_not_cost_the_others_in_its_frame():
    frame = msgpack.packb([3, {"type": "OfNextYear"}, {"type": "Cancel", "job": "j"}])
    assert decode(frame) == [Cancel("j")]
