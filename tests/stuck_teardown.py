"""Ends a run whose teardown hangs after a failure, and says what failed and where it hangs.

pytest-timeout stops its timer at a test's failure, and pytest prints failures only at the end.
"""

import faulthandler
import os
import sys
import threading

import pytest

_failures = {}


def pytest_exception_interact(node, report):
    _failures[node.nodeid] = report.longreprtext


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    seconds = float(item.config.getini("timeout") or 0)
    if item.nodeid not in _failures or not seconds:
        return (yield)
    timer = threading.Timer(seconds, _give_up, [item])
    timer.start()
    try:
        return (yield)
    finally:
        timer.cancel()


def _give_up(item):
    item.config.pluginmanager.getplugin("capturemanager").suspend(in_=True)
    print("", *_failures.values(), sep="\n\n")
    print(f"{item.nodeid} failed, and its teardown hangs:", flush=True)
    faulthandler.dump_traceback(sys.__stdout__)
    os._exit(1)
