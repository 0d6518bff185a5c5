import asyncio
import time

from compile_engine.server.http.event_loop import LOW_PRIORITY, PriorityLoop


def run(main):
    with asyncio.Runner(loop_factory=PriorityLoop) as runner:
        return runner.run(main())


def test_a_task_does_not_wait_for_the_low_priority_ones_and_they_keep_their_order():
    done = []

    async def busy(number):
        LOW_PRIORITY.set(True)
        await asyncio.sleep(0)
        time.sleep(0.002)  # longer than a slice
        done.append(number)

    async def main():
        tasks = asyncio.gather(*map(busy, range(50)))
        for _ in range(6):
            await asyncio.sleep(0)
        before = len(done)
        await tasks
        return before

    assert 0 < run(main) <= 6
    assert done == list(range(50))


def test_a_low_priority_callback_can_be_cancelled_or_fail():
    done, errors = [], []

    async def main():
        LOW_PRIORITY.set(True)
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, context: errors.append(type(context["exception"])))
        loop.call_soon(done.append, "cancelled").cancel()
        loop.call_soon(lambda: 1 / 0)
        loop.call_soon(done.append, "after")
        await asyncio.sleep(0)

    run(main)
    assert (done, errors) == (["after"], [ZeroDivisionError])
