"""Builds the C code. Everything else is in pyproject.toml."""

from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("transports/native")
UCX_HEADERS = Path(find_spec("libucx").origin).parent / "include"


def extension(name, sources):
    return Extension(
        name,
        sources=sorted(map(str, sources)),
        depends=sorted(map(str, NATIVE.parent.glob("*/*.h"))),
        include_dirs=[str(NATIVE)],
        extra_compile_args=[
            *("-std=gnu11", "-O2", "-Wall", "-fvisibility=hidden"),
            f"-isystem{UCX_HEADERS}",
        ],
        libraries=["dl", "pthread"],
        define_macros=[("Py_LIMITED_API", "0x030b0000")],
        py_limited_api=True,
    )


setup(
    ext_modules=[
        extension("kvfabric.transports._core", NATIVE.glob("*.c")),
        extension("kvfabric.kv._hashing", ["fabric/kv/_hashing.c"]),
        extension("kvfabric.router.engines.vllm._events", ["fabric/router/engines/vllm/_events.c"]),
        extension("kvfabric.router.misses._history", ["fabric/router/misses/_history.c"]),
        extension("kvfabric.scheduler._hint_table", ["scheduler/_hint_table.c"]),
        extension(
            "kvfabric.bench.transfer._limits", ["bench/transfer/limits.c", NATIVE / "copy.c"]
        ),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
