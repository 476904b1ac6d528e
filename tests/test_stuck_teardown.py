import subprocess
import sys

HANGS = """
import threading, pytest

@pytest.fixture
def never_closes():
    yield
    threading.Event().wait()

def test_it(never_closes):
    assert 1 + 1 == 3
"""


def test_a_teardown_that_hangs_after_a_failure_ends_the_run_and_shows_both(tmp_path):
    (tmp_path / "test_hangs.py").write_text(HANGS)
    command = [sys.executable, "-m", "pytest", "-p", "tests.stuck_teardown", "-o", "timeout=1"]
    command += ["--timeout=60", str(tmp_path)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert run.returncode == 1
    assert "assert 1 + 1 == 3" in run.stdout and "in never_closes" in run.stdout
