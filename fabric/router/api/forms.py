"""Reading and writing `multipart/form-data`, in which audio comes."""

import re
import secrets
from email.message import Message
from email.parser import HeaderParser
from typing import NamedTuple

from kvfabric.router.errors import ApiError, bad_request

MAX_PARTS = 1000
MAX_HEADER_BYTES = 8192
_NAME = re.compile(r"[\w.\[\]-]+", re.ASCII)
_UNSAFE_IN_HEADER = re.compile(r"[^\w./+-]", re.ASCII)


class FormField(NamedTuple):
    """One field of a form. It is a file if it has a `filename`."""

    name: str
    content: bytes
    filename: str | None = None
    media_type: str = "text/plain"


def parse_form(body: bytes, content_type: str) -> list[FormField]:
    """Return the parts of a form, in order. Raises ApiError if the body is no form."""
    try:
        return _parse_form(body, content_type)
    except (TypeError, ValueError, LookupError):  # Python's parser fails so on odd RFC 2231 forms.
        raise _malformed("a header's parameters cannot be read") from None


def _parse_form(body: bytes, content_type: str) -> list[FormField]:
    header = Message()
    header["content-type"] = content_type
    boundary = header.get_boundary()
    if header.get_content_type() != "multipart/form-data" or not boundary:
        raise _malformed("its Content-Type must be multipart/form-data, with a boundary")
    delimiter = b"\r\n--" + boundary.encode(errors="replace")
    _preamble, *parts = (b"\r\n" + body).split(delimiter, MAX_PARTS + 1)
    if not parts or not parts.pop().startswith(b"--"):
        raise _malformed(f"it is cut short, or has over {MAX_PARTS} parts")
    return [_parse_part(part) for part in parts]


def _parse_part(part: bytes) -> FormField:
    end = part.find(b"\r\n\r\n", 0, MAX_HEADER_BYTES)
    if end < 0:
        raise _malformed("the headers of a part do not end")
    headers = HeaderParser().parsestr(part[:end].decode("latin-1").lstrip())
    name = headers.get_param("name", header="content-disposition")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise _malformed("a part has no plain name")
    return FormField(name, part[end + 4 :], headers.get_filename(), headers.get_content_type())


def _malformed(cause: str) -> ApiError:
    return bad_request(f"The request body is not a valid form: {cause}.")


def encode_form(form: list[FormField]) -> tuple[bytes, str]:
    """Return a form's body and its content type. The boundary is one that no client can know."""
    boundary = secrets.token_hex(16)
    parts = []
    for part in form:
        headers = f'Content-Disposition: form-data; name="{part.name}"'
        if part.filename is not None:
            headers += f'; filename="{_UNSAFE_IN_HEADER.sub("_", part.filename)}"'
            headers += f"\r\nContent-Type: {_UNSAFE_IN_HEADER.sub('_', part.media_type)}"
        parts += [f"--{boundary}\r\n{headers}\r\n\r\n".encode(), part.content, b"\r\n"]
    parts.append(f"--{boundary}--\r\n".encode())
    return b"".join(parts), f"multipart/form-data; boundary={boundary}"
