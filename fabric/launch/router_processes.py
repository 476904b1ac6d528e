"""Several routers as the processes of one command, which share its HTTP port."""

import secrets
import signal
import socket
import sys
import time
from collections.abc import Sequence
from functools import partial

from kvfabric.base.errors import UsageError
from kvfabric.base.lifecycle import DRAIN_S
from kvfabric.base.net import listen
from kvfabric.launch.children import stop
from kvfabric.launch.commands import router_command
from kvfabric.launch.supervised import Child
from kvfabric.router.options import RouterOptions, Siblings

POLL_S = 0.1
_LAST_WAIT_S = DRAIN_S + 15


def run_routers(
    models: Sequence[str],
    options: RouterOptions,
    http: socket.socket,
    control: socket.socket,
    wait_for: int,
    count: int,
) -> None:
    """Run `count` routers until a signal comes, and start again any that ends before that.

    The first takes workers at `control`, and the others at the ports after it. This process keeps
    the sockets open, so a connection that comes during a restart is not refused.
    """
    host, first_port = control.getsockname()[:2]
    controls = [control, *(listen(host, first_port + number) for number in range(1, count))]
    ports = [each.getsockname()[1] for each in controls]
    family = secrets.token_hex(8)
    signals: list[int] = []
    for kind in (signal.SIGINT, signal.SIGTERM):
        signal.signal(kind, lambda received, _: signals.append(received))

    children: list[Child] = []
    try:
        for number, own_control in enumerate(controls):
            files = [http.fileno(), own_control.fileno()]
            flags = {
                "sockets": ",".join(map(str, files)),
                "wait-for": wait_for,
                "siblings": Siblings(family, number, ports).as_flag(),
            }
            command = partial(router_command, models, options, flags)
            children.append(Child(f"router {number}", command, {}, _print, files))
        _supervise(children, signals)
        http.close()  # Otherwise the kernel would go on taking connections that nobody answers.
        _pass_on(signals, children)
    finally:
        stop([child.process for child in children], grace_s=0)


def _print(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _supervise(children: list[Child], signals: list[int]) -> None:
    """Keep the processes running. Raises UsageError if a setting keeps one from its first start."""
    while not signals:
        for child in children:
            failure = None if child.restarts else child.failure()
            if isinstance(failure, UsageError):
                raise failure
            child.restart_if_crashed(or_stopped=True)
        time.sleep(POLL_S)


def _pass_on(signals: list[int], children: list[Child]) -> None:
    """Give the processes each signal that we get, until they have ended."""
    deadline = time.monotonic() + _LAST_WAIT_S
    while any(child.process.poll() is None for child in children) and time.monotonic() < deadline:
        while signals:
            number = signals.pop(0)
            for child in children:
                child.process.send_signal(number)
        time.sleep(POLL_S)
