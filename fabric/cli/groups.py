"""Letting several commands take the same group of options, as one argument."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Command = Callable[..., None]


def takes(**groups: Callable[..., object]) -> Callable[[Command], Command]:
    """Decorate a command so that one of its parameters stands for a whole group of flags.

    With `@takes(routing=router_options)`, the command gets a flag for each parameter of
    `router_options`, and receives that function's result as `routing`.
    """
    members = {name: inspect.signature(build).parameters for name, build in groups.items()}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            for name, build in groups.items():
                values[name] = build(**{member: values.pop(member) for member in members[name]})
            command(**values)

        # Typer makes the flags from this signature.
        parameters: list[inspect.Parameter] = []
        for name, parameter in inspect.signature(command).parameters.items():
            parameters += members[name].values() if name in members else [parameter]
        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
