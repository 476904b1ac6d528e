"""Finding, naming and reading the files that `kvfabric cache ingest` is given."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kvfabric.base.errors import UsageError, describe
from kvfabric.base.files import read_text
from kvfabric.base.sizes import MIB

MAX_BYTES = 16 * MIB
LONGEST_NAME = 256


class Document(NamedTuple):
    """A file to ingest, or something that was found in the place of one."""

    path: Path
    problem: str | None = None
    """Why it cannot be ingested, if that is plain without opening it."""

    @property
    def name(self) -> str:
        """Its path from the current folder, or its whole path if it lies elsewhere.

        So it does not depend on which other files are given, or on how the path was spelled.
        """
        # A link keeps its own name, but its folder may be reached in several ways.
        path = Path(os.path.realpath(self.path.parent), self.path.name)
        if path.is_relative_to(Path.cwd()):
            path = path.relative_to(Path.cwd())
        raw = os.fsencode(path)
        name = raw.decode(errors="backslashreplace")
        if len(name) <= LONGEST_NAME:
            return name
        digest = hashlib.sha256(raw).hexdigest()[:16]
        return digest + name[len(digest) - LONGEST_NAME :]

    def read(self) -> str:
        """Return the text, without a byte order mark. Raises UsageError if there is none."""
        if self.problem is not None:
            raise UsageError(self.problem)
        text = read_text(self.path, MAX_BYTES)
        if "\0" in text:
            raise UsageError("it is binary, and not text")
        if not text.strip():
            raise UsageError("it is empty")
        return text


def find_documents(paths: list[Path]) -> list[Document]:
    """List each file once, with those in the folders. In a folder, hidden names are left out."""
    documents: dict[str, Document] = {}
    for path in paths:
        found = [Document(path)]
        if os.path.isdir(path):
            found = list(_documents_in(path)) or [Document(path, "the folder has no files")]
        for document in found:
            documents.setdefault(document.name, document)
    return list(documents.values())


def _documents_in(folder: Path) -> Iterator[Document]:
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        yield Document(folder, f"cannot read the folder: {describe(error)}")
        return
    for path in paths:
        if os.path.isdir(path) and os.path.islink(path):
            yield Document(path, "it is a link to a folder, which is followed only if you name it")
        elif os.path.isdir(path):
            yield from _documents_in(path)
        elif os.path.exists(path) and not os.path.isfile(path):
            yield Document(path, "it is not an ordinary file")  # reading a pipe may never end
        else:
            yield Document(path)
