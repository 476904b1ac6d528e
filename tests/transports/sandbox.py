"""Forbidding a system call to this process, as a container's seccomp profile does."""

import ctypes
import errno
import platform
import struct

_NUMBERS = {
    "x86_64": {"process_vm_readv": 310, "vmsplice": 278, "splice": 275, "set_mempolicy": 238},
    "aarch64": {"process_vm_readv": 270, "vmsplice": 75, "splice": 76, "set_mempolicy": 237},
}
_NO_NEW_PRIVS, _SET_SECCOMP, _FILTER = 38, 22, 2
_LOAD, _IF_EQUAL, _RETURN, _FAIL, _ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000


def forbid(call):
    """Holds for this thread, and for the threads and processes that it starts."""
    steps = [
        (_LOAD, 0, 0, 0),
        (_IF_EQUAL, 0, 1, _NUMBERS[platform.machine()][call]),
        (_RETURN, 0, 0, _FAIL | errno.EPERM),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
    assert prctl(_SET_SECCOMP, _FILTER, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
