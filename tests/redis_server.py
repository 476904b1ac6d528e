"""A real Redis or Valkey on loopback."""

import contextlib
import shutil
import socket
import subprocess

from kvfabric.launch.children import kill, spawn
from tests.support import eventually, free_port


class RedisServer:
    def __init__(self):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        assert program, "this needs redis-server, which scripts/test installs"
        settings = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = spawn([program, *settings], stdout=subprocess.DEVNULL)
        eventually(self._answers)

    def _answers(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def kill(self):
        kill(self.process)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
