"""The release's Python names, commands, entry points and import paths are all still there."""

import ast
import inspect
import os
import subprocess
import sys
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.release.surface import commands, python_names, recorded

NAMES = recorded("names")


def signature_from(text):
    return inspect.signature(eval(f"lambda {text[1:-1]}: None"))


def check_that_old_calls_bind(old, new):
    """Tries the shortest call, and the longest by position and by keyword."""
    named = [p for p in old.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    positional = [p.name for p in named if p.kind is p.POSITIONAL_OR_KEYWORD]
    every = {p.name: p.name for p in named}
    keyword_only = {name: name for name in every if name not in positional}
    assert new.bind(*positional, **keyword_only).arguments == every
    assert new.bind(**every).arguments == every
    new.bind(**{p.name: p.name for p in named if p.default is p.empty})
    for parameter in old.parameters.values():
        if parameter not in named:
            assert parameter.kind in {p.kind for p in new.parameters.values()}
        elif parameter.default not in (parameter.empty, ...):
            assert new.parameters[parameter.name].default == parameter.default


@pytest.fixture(scope="module")
def current_names():
    return python_names()


@pytest.mark.parametrize(("name", "old"), recorded("python").items(), ids=recorded("python"))
def test_a_python_name_is_used_as_before(current_names, name, old):
    new = current_names[name]
    assert new.keys() == old.keys(), "it has become another kind of thing"
    assert set(old.get("caught_as", ())) <= set(new.get("caught_as", ()))
    assert set(new.get("abstract", ())) <= set(old.get("abstract", ())), "old subclasses lack it"
    if "signature" in old:
        check_that_old_calls_bind(
            signature_from(old["signature"]), signature_from(new["signature"])
        )


@pytest.mark.parametrize(
    "new",
    ["(a)", "(b, a=1)", "(a, c=1)", "(a, b)", "(a, b=2)", "(a, *, b=1)", "(a, b=1, *, c)"],
)
def test_a_signature_that_breaks_an_old_call_is_noticed(new):
    with pytest.raises((AssertionError, TypeError)):
        check_that_old_calls_bind(signature_from("(a, b=1)"), signature_from(new))


def test_each_command_takes_its_flags_and_variables_as_before():
    old, new = recorded("commands"), commands()
    assert old.keys() - new.keys() == set()
    for name, flag in old.items():
        assert new[name].get("values") == flag.get("values"), name
        assert flag.get("variable") in (None, new[name].get("variable")), name
    for name, flag in new.items():
        is_of_an_old_command = name.rpartition(" ")[0] in old
        if is_of_an_old_command and flag.get("required"):
            assert old.get(name, {}).get("required"), f"{name} has become required"


@pytest.mark.parametrize(
    ("group", "name"),
    [(group, name) for group, names in NAMES["entry_points"].items() for name in names],
)
def test_an_entry_point_loads(group, name):
    assert callable(entry_points(group=group)[name].load())


@pytest.mark.parametrize("engine", NAMES["classes_named_in_configuration"])
def test_a_class_that_an_engine_imports_by_name_is_in_its_module(engine):
    """Importing it needs the engine, so this reads the source. The engine's suite imports it."""
    path = NAMES["classes_named_in_configuration"][engine]
    statements = ast.parse(Path(find_spec(path["module"]).origin).read_text()).body
    defined = {each.name for each in statements if isinstance(each, ast.ClassDef)}
    for each in statements:
        if isinstance(each, ast.ImportFrom):
            defined.update(alias.asname or alias.name for alias in each.names)
    assert path["name"] in defined


EMBEDDING = """
import sys
import numpy as np
from kvfabric.transports import Endpoint, Spans

PAGE = 32 * 1024
source = np.random.default_rng().integers(0, 256, (64, PAGE), np.uint8)
target = np.zeros_like(source)

with Endpoint(sys.argv[1]) as owner, Endpoint(sys.argv[1]) as reader:
    descriptor = owner.register(source).descriptor
    connection = reader.connect(descriptor, into=reader.register(target))
    theirs, ours = np.array([7, 3, 60]), np.array([0, 1, 9])
    read = connection.read(Spans(theirs * PAGE, ours * PAGE, PAGE))
    read.wait()

assert (target[ours] == source[theirs]).all()
print(read.transport, read.lane)
"""


def test_the_manuals_example_reads():
    output = subprocess.check_output([sys.executable, "-c", EMBEDDING, "tcp"], text=True)
    assert output == "tcp tcp\n"


def test_a_transport_plug_in_of_the_release_is_told_what_to_change(with_plugins):
    command = [sys.executable, "-c", EMBEDDING, "proc"]
    done = subprocess.run(command, env=os.environ | with_plugins, text=True, capture_output=True)
    assert "the transport 'proc' lacks unregister" in done.stderr and "CHANGELOG.md" in done.stderr
