"""The fields of every message. `python -m tests.release.wire` records them for a release."""

import json
from pathlib import Path

import msgspec

from kvfabric.control import frames
from kvfabric.control.frames import Message

RECORD = Path(__file__).parent / "facts" / "wire.json"
_PROSE = ("description", "title", "default")


def _without_prose(schema):
    if isinstance(schema, list):
        return list(map(_without_prose, schema))
    if not isinstance(schema, dict):
        return schema
    return {key: _without_prose(value) for key, value in schema.items() if key not in _PROSE}


def wire():
    _, records = msgspec.json.schema_components([Message])
    return {"version": frames.VERSION, "records": _without_prose(records)}


if __name__ == "__main__":
    RECORD.write_text(json.dumps(wire()).replace('"required"', '\n"required"') + "\n")
