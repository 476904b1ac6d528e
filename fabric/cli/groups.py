"""Letting several commands take the same group of options, as one argument."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Command = Callable[..., None]


def takes(**groups: Callable[..., object]) -> Callable[[Command], Command]:
    """Each named parameter of the command gives way to those of the function that builds it."""
    members = {name: inspect.signature(build).parameters for name, build in groups.items()}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            for name, build in groups.items():
                values[name] = build(**{member: values.pop(member) for member in members[name]})
            command(**values)

        parameters = [
            member.replace(kind=member.KEYWORD_ONLY)
            for name, parameter in inspect.signature(command).parameters.items()
            for member in (members[name].values() if name in members else [parameter])
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
