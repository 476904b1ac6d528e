import subprocess
import sys


def test_the_handoff_and_the_command_load_neither_torch_nor_cupy():
    code = (
        "import sys, kvfabric.cli.main, kvfabric.handoff.agent\n"
        "from kvfabric.transports import Endpoint\n"
        "Endpoint().register(bytearray(8))\n"
        "print({'torch', 'cupy', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
