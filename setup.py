"""Builds the C core. Everything else is in pyproject.toml."""

from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("transports/native")
UCX_HEADERS = Path(find_spec("libucx").origin).parent / "include"

setup(
    ext_modules=[
        Extension(
            "kvfabric.transports._core",
            sources=sorted(map(str, NATIVE.glob("*.c"))),
            depends=sorted(map(str, NATIVE.glob("*.h"))),
            extra_compile_args=[
                *("-std=gnu11", "-O2", "-Wall", "-fvisibility=hidden"),
                f"-isystem{UCX_HEADERS}",
            ],
            libraries=["dl", "pthread"],
            define_macros=[("Py_LIMITED_API", "0x030b0000")],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
