"""What the manual points at exists: pages, headings, files, tests, commands and flags."""

import re
import shlex
from functools import cache
from pathlib import Path

import pytest
import typer.main

from kvfabric.cli.main import app

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FOLDERS = "bench|docs|examples|fabric|scheduler|scripts|tests|transports|\\.ci"
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose_of(page):
    return CODE_BLOCK.sub("", page.read_text())


def code_of(page):
    """Return each line of the page's shell examples, and each piece of inline code."""
    pieces = re.findall(r"`([^`]+)`", prose_of(page))
    for language, code in CODE_BLOCK.findall(page.read_text()):
        if language == "sh":
            pieces += code.replace("\\\n", " ").splitlines()
    return pieces


def anchors_of(page):
    """Return the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", prose_of(page)):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        has_headings = target.suffix == ".md"
        if not target.exists() or (anchor and has_headings and anchor not in anchors_of(target)):
            broken.append(link)
    return broken


def missing_paths(page):
    paths = re.findall(rf"(?<![\w./-])(?:{FOLDERS})/[\w./-]*", "\n".join(code_of(page)))
    return [path for path in paths if not (ROOT / path).exists()]


@cache
def names_of_tests():
    source = "\n".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))
    return set(re.findall(r"def (test_\w+)", source))


def missing_tests(page):
    named = [piece for piece in code_of(page) if re.fullmatch(r"test_\w+", piece)]
    return [name for name in named if name not in names_of_tests()]


def unknown_words(page):
    """Return each subcommand or flag that the page gives to `kvfabric`, but that it refuses."""
    unknown = []
    for piece in code_of(page):
        if not piece.startswith("kvfabric "):
            continue
        words = shlex.split(piece, comments=True)[1:]
        if "--" in words:  # What follows goes to the engine.
            words = words[: words.index("--")]
        command = typer.main.get_command(app)
        while words and words[0] in getattr(command, "commands", {}):
            command = command.commands[words.pop(0)]
        if words and hasattr(command, "commands") and words[0].islower():
            words_to_check = words[:1]  # Capitals, as in COMMAND, would be a placeholder.
        else:
            words_to_check = [word.partition("=")[0] for word in words if word.startswith("--")]
        known = {"--help"}
        for parameter in command.params:
            known.update(parameter.opts, parameter.secondary_opts)
        unknown += [word for word in words_to_check if word not in known]
    return unknown


@for_each_page
def test_relative_links_lead_to_a_file_and_a_heading(page):
    assert broken_links(page) == []


@for_each_page
def test_the_paths_and_tests_that_a_page_names_exist(page):
    assert missing_paths(page) + missing_tests(page) == []


@for_each_page
def test_the_commands_and_flags_that_a_page_shows_exist(page):
    assert unknown_words(page) == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    others = [page.relative_to(ROOT) for page in PAGES if page.name != "README.md"]
    assert [page for page in others if f"]({page})" not in readme] == []


def test_each_kind_of_stale_reference_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `good` title\n"
        "See [this](#a-good-title), [that](#gone) and [another page](gone.md).\n"
        "Run `scripts/test`, `scripts/gone`, `test_that_is_gone` or `kvfabric cache gone`.\n"
        "```sh\nkvfabric up --model M \\\n  --gone 1 -- --for-the-engine\n```\n"
    )
    assert broken_links(page) == ["#gone", "gone.md"]
    assert missing_paths(page) == ["scripts/gone"]
    assert missing_tests(page) == ["test_that_is_gone"]
    assert unknown_words(page) == ["gone", "--gone"]
