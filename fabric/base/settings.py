"""Settings. Each kind of process has one record of them, which is a frozen dataclass.

A field's name, type and default stand only there. The field `disk_cache` is the flag
`--disk-cache`, the variable KVFABRIC_DISK_CACHE, and the key `disk_cache` in an engine's own
configuration. A field that is itself a record adds its fields, without a prefix.
"""

import dataclasses
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec

from kvfabric.base.errors import UsageError
from kvfabric.base.sizes import parse_size

Record = TypeVar("Record")


class Flag(NamedTuple):
    """How the command line takes a setting. A size is written like 4GiB, and given in bytes."""

    help: str
    metavar: str | None = None
    least: float | None = None
    is_size: bool = False
    is_hidden: bool = False


def flag(default: Any, help: str, *, is_secret: bool = False, **how: Any) -> Any:
    """Declare a field that the commands have a flag for. `how` are the other fields of `Flag`."""
    metadata = {"flag": Flag(help, **how)}
    return dataclasses.field(default=default, repr=not is_secret, metadata=metadata)


def fields_of(kind: Any) -> Iterator[dataclasses.Field[Any]]:
    """Yield the fields of a record, with those of an inner record in its place."""
    for field in dataclasses.fields(kind):
        yield from fields_of(field.type) if dataclasses.is_dataclass(field.type) else [field]


def variable_of(name: str) -> str:
    """Return the name of the environment variable for a field or a flag."""
    return "KVFABRIC_" + name.upper().replace("-", "_")


def read(
    kind: Any, owner: str, given: Mapping[str, Any], no_variable: Collection[str] = ()
) -> dict[str, Any]:
    """Return the checked values of the fields that are `given`, or else set by their variables.

    A field that is given as None is left at its default. Keys that are no field are ignored.
    """
    values = {}
    for field in fields_of(kind):
        variable = None if field.name in no_variable else os.environ.get(variable_of(field.name))
        value = given.get(field.name, variable or None)
        if value is None:
            continue
        how = field.metadata.get("flag")
        try:
            if how and how.is_size:
                value = parse_size(str(value), how.least)
            values[field.name] = msgspec.convert(value, field.type, strict=False)
        except (UsageError, msgspec.ValidationError) as error:
            raise UsageError(f"the setting {field.name!r} of {owner} is wrong: {error}") from None
    return values


def build(kind: type[Record], values: Mapping[str, Any]) -> Record:
    """Make a record, and those within it, from the values of their fields."""
    own = {}
    for field in dataclasses.fields(kind):  # type: ignore[arg-type]
        if isinstance(field.type, type) and dataclasses.is_dataclass(field.type):
            own[field.name] = build(field.type, values)
        elif field.name in values:
            own[field.name] = values[field.name]
    return kind(**own)


def as_variables(record: Any) -> dict[str, str]:
    """Return the variables that give a child process the values of a record's flags."""
    variables: dict[str, str] = {}
    for field in dataclasses.fields(record):
        value = getattr(record, field.name)
        if dataclasses.is_dataclass(value):
            variables |= as_variables(value)
        elif "flag" in field.metadata and value is not None:
            variables[variable_of(field.name)] = str(value)
    return variables


def export(**values: object) -> None:
    """Set the variables of those values that are given, for this process and all that it starts.

    This is only for what guards every socket: the secret, `insecure` and `data_ports`. A program
    that uses `KVAgent` or `Endpoint` has no record, and sets them by the same variables.
    """
    os.environ.update({variable_of(name): str(value) for name, value in values.items() if value})
