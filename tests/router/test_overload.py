"""When the router refuses a request because of its own lag."""

import asyncio
import time

import pytest

from kvfabric.router.api.overload import BURST_S, TOLERATED_LAG_S, Admission
from kvfabric.router.errors import ApiError
from tests.support import until


@pytest.fixture
async def admission():
    admission = Admission(max_requests=10)
    task = asyncio.create_task(admission.run())
    await asyncio.sleep(0)
    yield admission
    task.cancel()


def admits(admission):
    try:
        with admission:
            return True
    except ApiError as error:
        assert error.status == 429
        return False


def compute(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


async def test_a_lasting_lag_refuses_requests_until_it_is_over(admission, caplog):
    async with asyncio.timeout(30):
        while admits(admission):
            await asyncio.sleep(0)
            compute(2 * TOLERATED_LAG_S)
    assert "overloaded" in caplog.text
    await until(lambda: admits(admission))


async def test_a_flood_within_one_turn_of_the_loop_is_cut_short(admission):
    compute(BURST_S * 1.2)
    assert not admits(admission)


async def test_a_pause_of_the_process_is_no_overload(admission):
    time.sleep(2 * BURST_S)
    assert admits(admission)
    await asyncio.sleep(0.001)
    assert admits(admission)
