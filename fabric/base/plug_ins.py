"""Loading a plug-in: a transport, a tier or a policy that another package registers."""

from collections.abc import Sequence
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from kvfabric.base.errors import UsageError, describe


def plug_in_names(group: str) -> list[str]:
    """List the names that are installed under a group of entry points."""
    return sorted(entry_points(group=group).names)


def load_plug_in(what: str, group: str, name: str, other_choices: Sequence[str] = ()) -> Any:
    """Return what an entry point of the group, or else `module:Class`, names.

    Raises UsageError, which calls it a `what`.
    """
    found = entry_points(group=group, name=name)
    if not found and ":" not in name:
        known = ", ".join([*other_choices, *plug_in_names(group)])
        advice = f"Choose from: {known}." if known else f"No package has registered one as {group}."
        raise UsageError(f"there is no {what} {name!r}. {advice}")
    try:
        return (found[name] if found else EntryPoint(name, name, group)).load()
    except Exception as error:
        raise UsageError(f"the {what} {name!r} failed to load: {describe(error)}") from error
