"""Describes the public surface of whichever kvfabric is installed.

`facts/python.json` and `facts/commands.json` describe what the manual of the release at commit
2d18349 showed. An entry there changes only together with its step in CHANGELOG.md.
"""

import inspect
import json
from importlib import import_module
from pathlib import Path

import typer

FACTS = Path(__file__).with_name("facts")
PUBLIC_MODULES = ("kvfabric", "kvfabric.cache", "kvfabric.scheduler", "kvfabric.transports")
# Users receive or implement these classes, but never call their constructors.
NOT_CONSTRUCTED = (
    "Connection", "KVLoad", "KVOffer", "OfferOutcome", "Policy", "Read", "Region", "Request",
    "Transfer", "Worker",
)  # fmt: skip
PROTOCOL_METHODS = ("__await__", "__enter__", "__exit__", "__len__")


def recorded(name):
    return json.loads((FACTS / f"{name}.json").read_text())


def python_names():
    """Maps each public name, and each public member of a class, to a description of it."""
    names = {}
    for module in map(import_module, PUBLIC_MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(value):
                names[path] = _describe(value)
                continue
            names[path] = _describe_class(value)
            for member in _members(value):
                names[f"{path}.{member}"] = _describe(getattr(value, member, None))
    return names


def _members(cls):
    members = set()
    for owner in cls.__mro__:
        if owner.__module__.startswith("kvfabric"):
            members |= {*vars(owner), *inspect.get_annotations(owner)}
    return sorted(name for name in members if name[0] != "_" or name in PROTOCOL_METHODS)


def _describe_class(cls):
    if issubclass(cls, Exception):
        return {"caught_as": [base.__name__ for base in cls.__mro__[1:-2]]}
    description = {"abstract": sorted(getattr(cls, "__abstractmethods__", ()))}
    if cls.__name__ not in NOT_CONSTRUCTED:
        description |= _describe(cls)
    return description


def _describe(value):
    """Describes a callable by its parameters, as `def` writes them. An attribute has none."""
    if not callable(value):
        return {}
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_literal(parameter.default))
        for parameter in inspect.signature(value).parameters.values()
    ]
    return {"signature": str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")}


def _literal(default):
    is_literal = isinstance(default, str | int | float | None) and default != float("inf")
    return default if is_literal or default is inspect.Parameter.empty else ...


def commands():
    """Maps each command, and each of its flags and arguments, to a description of it."""
    app = import_module("kvfabric.cli.main").app
    return dict(_walk("kvfabric", typer.main.get_command(app)))


def _walk(path, command):
    yield path, {}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for place, argument in enumerate(arguments, start=1):
        yield f"{path} <{place}>", {"required": argument.required, "values": argument.nargs}
    for option in command.params:
        if option.param_type_name == "option" and not option.hidden:
            description = {
                "required": option.required,
                "values": 0 if option.is_flag else option.nargs,
                "variable": option.envvar,
            }
            for flag in (*option.opts, *option.secondary_opts):
                yield f"{path} {flag}", description
    for name, inner in getattr(command, "commands", {}).items():
        yield from _walk(f"{path} {name}", inner)


def fields_of(response):
    """Lists the dotted names of a JSON answer's fields, or the names of Prometheus metrics."""
    if response.headers["content-type"].startswith("application/json"):
        return set(_field_names(response.json(), ""))
    lines = response.text.splitlines()
    return {line.split()[2] for line in lines if line.startswith("# TYPE ")}


def _field_names(value, prefix):
    if isinstance(value, list):
        for item in value:
            yield from _field_names(item, prefix)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield prefix + name
            yield from _field_names(item, f"{prefix}{name}.")
