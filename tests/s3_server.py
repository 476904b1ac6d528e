"""A real S3 server, MinIO, on loopback."""

import contextlib
import http.client
import os
import shutil
import subprocess
import tempfile
from unittest import mock

import boto3

from kvfabric.launch.children import kill, spawn
from tests.support import eventually, free_port

ACCESS_KEY = "test-access-key"
SECRET_KEY = "test/secret+key"
REGION = "us-east-1"


class S3Server:
    """It has one empty bucket. Set the variables of `env`, and give `url` to --s3.

    The objects are kept in a temporary folder inside `parent`, and outlive `kill` and `start`.
    """

    def __init__(self, parent=None):
        self.port = free_port()
        self.bucket = "kvfabric"
        self.url = f"s3://{self.bucket}/cache"
        self.endpoint = f"http://127.0.0.1:{self.port}"
        # These override the user's own settings, so that no other server is ever contacted.
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false",
            "AWS_DEFAULT_REGION": REGION,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_SESSION_TOKEN": "",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "MINIO_UPDATE": "off",
        }
        self._folder = tempfile.TemporaryDirectory(prefix="minio-", dir=parent)
        self.start()
        self.client().create_bucket(Bucket=self.bucket)

    def client(self, **options):
        """Make a plain boto3 client of this server."""
        with mock.patch.dict(os.environ, self.env):
            return boto3.Session().client("s3", endpoint_url=self.endpoint, **options)

    def start(self):
        program = shutil.which("minio")
        assert program, "this needs minio, which scripts/test installs"
        folder = self._folder.name
        settings = ["--address", f"127.0.0.1:{self.port}", "--certs-dir", f"{folder}/certs"]
        variables = {
            "HOME": folder,
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.process = spawn(
            [program, "server", "--quiet", *settings, f"{folder}/data"],
            env=variables,
            stdout=subprocess.DEVNULL,
        )
        eventually(self._is_ready)

    def _is_ready(self):
        assert self.process.poll() is None, "minio has exited"
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)
        with contextlib.suppress(OSError), contextlib.closing(connection):
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200

    def kill(self):
        kill(self.process)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()
