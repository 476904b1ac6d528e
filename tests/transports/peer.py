"""A process that serves a region of known bytes. Imports no torch: it also runs under emulation."""

import os
import signal
import subprocess
import sys
import time

import msgspec
import numpy as np
import psutil

from kvfabric.transports import Endpoint, allocate
from kvfabric.transports.region import decode_descriptor


def python_path(*folders):
    """Return a PYTHONPATH for a child that adds these folders, and finds the same kvfabric."""
    inherited = os.environ.get("PYTHONPATH")
    return os.pathsep.join(str(each) for each in (*folders, inherited) if each)


def pattern(size, seed=0):
    """No two words are alike, so a span from the wrong place cannot pass for the right one."""
    words = np.arange(seed << 40, (seed << 40) + (size + 7) // 8, dtype=np.uint64)
    words += np.uint64(1)
    words *= np.uint64(0x9E3779B97F4A7C15)
    return words.view(np.uint8)[:size]


def pools_of(contents, device, buffers):
    """Separate allocations of uneven sizes, some tiny and some odd, that hold those contents."""
    cuts = np.random.default_rng(buffers).choice(contents.size - 9, max(buffers - 3, 0), False) + 9
    cuts = sorted([1, 8, *cuts][: buffers - 1])
    return [pool_of(part, device) for part in np.split(contents, cuts)]


def contents_of(pools):
    return np.concatenate([pool if isinstance(pool, np.ndarray) else pool.get() for pool in pools])


def pool_of(contents, device):
    if device.startswith("emulated"):
        from tests.transports.gpu import emulated

        pool = emulated.Array(contents.size, device.partition("-")[2] or "legacy")
        pool[:] = contents
        return pool
    if device.startswith("cuda"):
        import cupy

        if device == "cuda-vmm":
            os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
            import torch

            pool = cupy.asarray(torch.from_numpy(contents).cuda())
        else:
            pool = cupy.asarray(contents)
        cupy.cuda.runtime.deviceSynchronize()
        return pool
    if device == "private":
        return contents.copy()
    pool = allocate(contents.size)
    pool[:] = contents
    return pool


def listening():
    return {c.laddr.port for c in psutil.Process().net_connections() if c.status == "LISTEN"}


def listeners_in(descriptor):
    """The address of each of our own TCP listeners that a descriptor names, as a dict."""
    peer = decode_descriptor(descriptor)
    lanes = [msgspec.msgpack.decode(address) for address in peer.addresses.values()]
    found = [lane.get("lifeline") or lane for lane in lanes]
    others = peer.checker, peer.staging and peer.staging.address
    found += [msgspec.structs.asdict(address) for address in others if address]
    return [address for address in found if "port" in address]


def own_ports(descriptor):
    return {address["port"] for address in listeners_in(descriptor)}


class Peer:
    def __init__(
        self, transport, size, *, seed=0, device="shared", host="127.0.0.1", buffers=1, env=None
    ):
        self.contents = pattern(size, seed)
        arguments = [transport, str(size), str(seed), device, host, str(buffers)]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tests.transports.peer", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **(env or {})},
        )
        self.descriptor = bytes.fromhex(self._answer("descriptor"))

    def _answer(self, word):
        for line in self.process.stdout:  # UCX logs to standard output too
            if line.startswith(word):
                return line.removeprefix(word).strip()
        raise RuntimeError(f"the peer ended with status {self.process.wait()}")

    def close_region(self):
        """The peer then puts other bytes into the memory."""
        self._order("close the region")

    def close_endpoint(self):
        self._order("close the endpoint")

    def _order(self, order):
        print(order, file=self.process.stdin, flush=True)
        self._answer("closed")

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        while psutil.Process(self.process.pid).status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.process.stdin.close()
        self.process.stdout.close()


def main(transport, size, seed, device, host, buffers):
    with Endpoint(transport, host=host) as endpoint:
        pools = pools_of(pattern(int(size), int(seed)), device, int(buffers))
        region = endpoint.register(pools)
        print("descriptor", region.descriptor.hex(), flush=True)
        while sys.stdin.readline() == "close the region\n":
            region.close()
            for pool in pools:
                pool[:] = 0xEE
            contents_of(pools)  # waits for a GPU
            print("closed", flush=True)
    print("closed", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
