"""A tier in an S3 bucket, on AWS or on any server that speaks S3."""

import contextlib
import io
import logging
import os
import re
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from http import HTTPStatus
from importlib import import_module
from itertools import accumulate
from typing import Any

from kvfabric.base.errors import UsageError, describe
from kvfabric.base.event_loop import DaemonThreads
from kvfabric.cache.backends.tier import Bytes, Listed, ReadNext, Tier, TierFull

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 3.0
READ_TIMEOUT_S = 10.0
ATTEMPTS = 2
CHECK_TIMEOUT_S = 2.0
"""The check of the bucket at start is tried once, and waits this long for an answer."""

_URL = re.compile(r"s3://(?P<bucket>[\w.-]{3,255})(?P<prefix>/[^@?#]*)?", re.ASCII | re.IGNORECASE)
_SET_KEYS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
_ADVICE = {
    "NoSuchBucket": "There is no such bucket. Create it, or check AWS_ENDPOINT_URL.",
    "InvalidAccessKeyId": f"The server does not know the access key. {_SET_KEYS}",
    "SignatureDoesNotMatch": f"The secret key is wrong. {_SET_KEYS}",
    "AccessDenied": "The credentials need s3:ListBucket, GetObject, PutObject and DeleteObject.",
}
_FULL = {"QuotaExceeded", "XMinioAdminBucketQuotaExceeded", "XMinioStorageFull"}
"""Ceph and MinIO answer so. AWS has no quotas."""
_VERSIONS_STAY = (
    "{place} keeps versions, so what was deleted is only hidden. "
    "The credentials need s3:ListBucketVersions and s3:DeleteObjectVersion."
)
_OTHER_ADVICE = "Check the URL, the credentials, AWS_ENDPOINT_URL and AWS_DEFAULT_REGION."


class S3Tier(Tier):
    """Keeps each entry in an object. Any thread may call it: its client pools connections.

    The endpoint, the region and the credentials come from boto3's own settings.
    """

    # S3 limits the speed of each connection, so it takes many of them to fill a link.
    parallel_calls = 32

    def __init__(self, place: str, namespace: str) -> None:
        super().__init__(place, namespace)
        self._bucket, folders = _parse_url(place)
        self._parent = "".join(f"{folder}/" for folder in folders)
        self._prefix = f"{self._parent}{namespace}/"
        self._has_versions = False
        """If we may not ask for this, it turns true once an answer has named a version."""
        self._lists_versions = True
        """Some servers, such as Cloudflare's R2, name versions but keep and list none."""
        try:
            boto3 = import_module("boto3")
        except ImportError:
            raise UsageError("--s3 needs its client: pip install boto3") from None
        with _explaining_settings():
            session = boto3.Session()
            self._client = _make_client(session, CONNECT_TIMEOUT_S, READ_TIMEOUT_S, ATTEMPTS)
            self._check_bucket(session)
        self._threads = DaemonThreads("kvfabric-s3", self.parallel_calls)
        weakref.finalize(self, self._threads.shutdown)

    def _check_bucket(self, session: Any) -> None:
        """Raise UsageError if the server refuses us. One that does not answer is only logged."""
        errors = import_module("botocore.exceptions")
        no_answer = errors.ConnectionError, errors.ReadTimeoutError, errors.ConnectionClosedError
        client = _make_client(session, CHECK_TIMEOUT_S, CHECK_TIMEOUT_S, attempts=1)
        try:
            _check_credentials(session)
            # The answer to a HEAD would not say what is wrong.
            client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)
            with contextlib.suppress(errors.ClientError):
                self._has_versions = "Status" in client.get_bucket_versioning(Bucket=self._bucket)
        except no_answer as error:
            log.warning("%s is a miss until it answers: %s", self.place, describe(error))
        except errors.ClientError as error:
            code = error.response["Error"].get("Code")
            if not _is_temporary(_status_of(error)):
                advice = _ADVICE.get(code, _OTHER_ADVICE)
                raise UsageError(f"cannot use {self.place} ({code}). {advice}") from None
            log.warning("%s is a miss until it recovers: it answers %s", self.place, code)
        finally:
            client.close()

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        """Store the entry with a single PUT, which is atomic."""
        try:
            answer = self._client.put_object(**self._address(name), Body=_PartsFile(parts))
        except self._client.exceptions.ClientError as error:
            if error.response["Error"].get("Code") in _FULL:
                raise TierFull(f"{self.place} is full") from None
            raise
        self._has_versions |= "VersionId" in answer

    def get(self, name: str, start: int, length: int) -> Bytes | None:
        """Read a range of the object with one GET."""
        body = self._request_range(name, start, length)
        if body is None:
            return None
        with contextlib.closing(body):
            return _read_next(body, length)

    def delete(self, name: str) -> None:
        """Delete the object and all its versions. S3 reports success even if there was none."""
        answer = self._client.delete_object(**self._address(name))
        self._has_versions |= bool(answer.get("DeleteMarker"))
        if self._has_versions:
            self._delete_hidden(self._prefix + name)

    def _delete_hidden(self, prefix: str) -> None:
        """Delete every version under a prefix that is not an object's present one."""

        def delete(version: dict[str, Any]) -> None:
            key, number = version["Key"], version["VersionId"]
            self._client.delete_object(Bucket=self._bucket, Key=key, VersionId=number)

        if not self._lists_versions:
            return
        markers: list[dict[str, Any]] = []
        try:
            for page in self._pages("list_object_versions", prefix):
                hidden = [each for each in page.get("Versions", []) if not each["IsLatest"]]
                list(self._threads.map(delete, hidden))
                # A marker goes after all its versions, or the newest of them would come back.
                markers += page.get("DeleteMarkers", [])
                unfinished = page.get("NextKeyMarker") if page["IsTruncated"] else None
                list(self._threads.map(delete, (m for m in markers if m["Key"] != unfinished)))
                markers = [each for each in markers if each["Key"] == unfinished]
        except self._client.exceptions.ClientError as error:
            if _status_of(error) == HTTPStatus.NOT_IMPLEMENTED:
                self._lists_versions = False
                return
            if _status_of(error) != HTTPStatus.FORBIDDEN:
                raise
            if self.why_deleted_values_stay is None:
                log.warning("%s", _VERSIONS_STAY.format(place=self.place))
            self.why_deleted_values_stay = _VERSIONS_STAY.format(place=self.place)
        else:
            self.why_deleted_values_stay = None

    def _pages(self, listing: str, prefix: str, **more: str) -> Iterator[dict[str, Any]]:
        paginator = self._client.get_paginator(listing)
        yield from paginator.paginate(Bucket=self._bucket, Prefix=prefix, **more)

    def names(self) -> Iterator[str]:
        """List the namespace, at the cost of one request for each 1,000 names.

        It also deletes the versions that rewrites, or deletes by other means, have left.
        """
        for page in self._pages("list_objects_v2", self._prefix):
            for listed in page.get("Contents", []):
                yield listed["Key"].removeprefix(self._prefix)
        if self._has_versions:
            self._delete_hidden(self._prefix)

    def values_beside(self, is_wanted: Callable[[str], bool]) -> Iterator[Listed]:
        pages = self._pages("list_objects_v2", self._parent, Delimiter="/")
        for prefix in [each["Prefix"] for page in pages for each in page.get("CommonPrefixes", [])]:
            namespace = prefix.removeprefix(self._parent).rstrip("/")
            for page in self._pages("list_objects_v2", prefix) if is_wanted(namespace) else ():
                for listed in page.get("Contents", []):
                    yield namespace, listed["Key"].removeprefix(prefix), listed["Size"]

    def holds(self, names: Sequence[str]) -> list[bool]:
        return list(self._threads.map(self._exists, names))

    def _exists(self, name: str) -> bool:
        try:
            self._client.head_object(**self._address(name))
        except self._client.exceptions.ClientError as error:
            if _status_of(error) == HTTPStatus.NOT_FOUND:
                return False
            raise
        return True

    @contextlib.contextmanager
    def reading(self, name: str, size: int) -> Iterator[ReadNext]:
        """Send one GET, and read its answer as it arrives."""
        body = self._request_range(name, 0, size)
        with contextlib.closing(io.BytesIO() if body is None else body) as stream:
            yield partial(_read_next, stream)

    def _request_range(self, name: str, start: int, length: int) -> Any:
        """Return the unread body of a GET, or None if there is no such object."""
        if not length:
            return io.BytesIO()
        wanted = f"bytes={start}-{start + length - 1}"
        try:
            answer = self._client.get_object(**self._address(name), Range=wanted)
        except self._client.exceptions.NoSuchKey:
            return None
        except self._client.exceptions.ClientError as error:
            if _status_of(error) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return io.BytesIO()  # The object ends before `start`.
            raise
        self._has_versions |= "VersionId" in answer
        return answer["Body"]

    def _address(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}


class _PartsFile:
    """Shows parts to boto3 as one file, without joining them. One upload's thread owns it."""

    def __init__(self, parts: Sequence[Bytes]) -> None:
        self._parts = [memoryview(part).cast("B") for part in parts]
        self._starts = list(accumulate(map(len, self._parts), initial=0))
        self._size = self._starts[-1]
        self._position = 0

    def read(self, count: int) -> Bytes:
        """Return a view of up to `count` bytes, which stops at the end of a part."""
        if self._position >= self._size:
            return b""
        index = bisect_right(self._starts, self._position) - 1
        offset = self._position - self._starts[index]
        data = self._parts[index][offset : offset + count]
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Move as a file does. boto3 seeks to learn the size, and to send the body again."""
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def tell(self) -> int:
        """Return the offset of the next byte to be read."""
        return self._position


def _read_next(body: Any, count: int) -> Bytes:
    # `read` receives straight into its result. urllib3's `readinto` would add a copy.
    data: bytes = body.read(count)
    if len(data) < count:
        data += body.read()  # This raises if the connection broke before the end.
    return data


def _status_of(error: Any) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])


def _is_temporary(status: int) -> bool:
    return status >= 500 or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


def _parse_url(url: str) -> tuple[str, list[str]]:
    """Return the bucket and the prefix's folders. A wrong URL is not shown: it may hold keys."""
    match = _URL.fullmatch(url)
    if match is None:
        raise UsageError(
            "--s3 must have the form s3://BUCKET/PREFIX, with no @, ? or #. Give the server in "
            "AWS_ENDPOINT_URL, and the keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    folders = (match["prefix"] or "").split("/")
    return match["bucket"], [folder for folder in folders if folder]


def _make_client(session: Any, connect_s: float, read_s: float, attempts: int) -> Any:
    config = import_module("botocore.config").Config(
        connect_timeout=connect_s,
        read_timeout=read_s,
        retries={"mode": "standard", "total_max_attempts": attempts},
        # Loads, saves and HEADs may all run at once.
        max_pool_connections=3 * S3Tier.parallel_calls,
        # Every value is authenticated when it is decrypted, so hashing it here would add nothing.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3={"payload_signing_enabled": False},
    )
    client = session.client("s3", config=config)
    if "@" in client.meta.endpoint_url:  # boto3 would quote it in every error of a connection.
        raise UsageError(f"the S3 endpoint's URL must not hold credentials. {_SET_KEYS}")
    return client


def _check_credentials(session: Any) -> None:
    credentials = session.get_credentials()
    if credentials is None:
        raise UsageError(f"--s3 found no credentials. {_SET_KEYS}")
    keys = credentials.get_frozen_credentials()
    # Python refuses a header with a line break, in an error that quotes the header.
    if not f"{keys.access_key}{keys.secret_key}{keys.token}".isprintable():
        raise UsageError("an S3 key or token holds a line break or a control character. Remove it.")


@contextlib.contextmanager
def _explaining_settings() -> Iterator[None]:
    """Turn boto3's complaints about its settings into UsageErrors that quote no secret."""
    errors = import_module("botocore.exceptions")
    harmless = errors.ProfileNotFound, errors.PartialCredentialsError, errors.ConfigParseError
    try:
        yield
    except UsageError:
        raise
    except harmless as error:
        raise UsageError(f"--s3 cannot use the AWS settings: {error}") from None
    except Exception as error:
        raise UsageError(
            f"--s3 cannot use the AWS settings ({type(error).__name__}). Check the credentials, "
            "AWS_DEFAULT_REGION, and that AWS_ENDPOINT_URL has the form https://HOST:PORT."
        ) from None
