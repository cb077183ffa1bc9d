"""Running coroutines together leaves none behind, and raises errors as they were raised."""

import asyncio

import pytest

from tinsmith.core.errors import UserError
from tinsmith.system.tasks import background_tasks, gather_or_cancel


async def fail():
    await asyncio.sleep(0)
    raise UserError("first")


async def wait_for_ever(cleaned_up):
    try:
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(0)
        cleaned_up.append(True)


def test_results_come_in_the_order_of_the_coroutines():
    coroutines = [asyncio.sleep(0.01, "slow"), asyncio.sleep(0, "fast")]
    assert asyncio.run(gather_or_cancel(coroutines)) == ["slow", "fast"]
    assert asyncio.run(gather_or_cancel([])) == []


def test_the_first_error_is_raised_bare_once_the_others_have_ended():
    async def run():
        cleaned_up = []
        with pytest.raises(UserError, match="first"):
            await gather_or_cancel([wait_for_ever(cleaned_up), fail()])
        assert cleaned_up == [True]
        assert asyncio.current_task().cancelling() == 0

    asyncio.run(run())


def test_a_cancelled_coroutine_cancels_the_others_and_the_caller():
    async def await_cancelled_future():
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        await future

    async def run():
        cleaned_up = []
        with pytest.raises(asyncio.CancelledError):
            await gather_or_cancel([wait_for_ever(cleaned_up), await_cancelled_future()])
        assert cleaned_up == [True]

    asyncio.run(run())


def test_a_timeout_around_the_coroutines_ends_them_all():
    async def run():
        cleaned_up = []
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await gather_or_cancel([wait_for_ever(cleaned_up), wait_for_ever(cleaned_up)])
        assert cleaned_up == [True, True]

    asyncio.run(run())


def test_background_tasks_do_not_disturb_the_block_and_are_cancelled_after_it():
    async def run():
        with background_tasks([fail(), wait_for_ever([])]) as (failing, waiting):
            await asyncio.wait([failing])
        assert isinstance(failing.exception(), UserError)
        await asyncio.wait([waiting])
        assert waiting.cancelled()

    asyncio.run(run())
