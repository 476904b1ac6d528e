"""Running the command in this process, since a new one takes seconds to import transformers."""

import io
from subprocess import CompletedProcess
from unittest import mock

import pytest

from kvfabric.cli.main import main


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    argv = ["kvfabric", *map(str, arguments)]
    with (
        mock.patch.multiple("sys", argv=argv, stdout=out, __stdout__=out, stderr=err),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return CompletedProcess(argv, ended.value.code, out.getvalue(), err.getvalue())
