import asyncio
import threading

import pytest

from deployments.runtime import budgets
from deployments.runtime.budgets import Budget
from deployments.scheduling.ticket import Ticket


async def ask(budget, size, **ticket):
    waiter = asyncio.create_task(budget.take(size, Ticket(**ticket)))
    await asyncio.sleep(0)
    return waiter


def test_shares_wait_for_room_and_one_over_the_limit_runs_alone():
    async def main():
        budget = Budget(1000, reserve=100)
        first, huge, last = await budget.take(600), await ask(budget, 5000), await ask(budget, 300)
        assert (budget.held, budget.waiting) == (600, 2), (
            "the last would fit, but may not starve the huge one"
        )
        (await budget.take(50)).release()  # a small one passes them all
        first.release()
        assert (budget.held, budget.waiting) == (5000, 1)
        (await huge).release()
        (await last).shrink(10)
        assert (budget.held, budget.waiting) == (10, 0)

    asyncio.run(main())


def test_small_shares_wait_only_while_there_is_no_room_for_them():
    async def main():
        budget = Budget(1000, reserve=100)
        large = await budget.take(1000)
        for _ in range(12):
            await ask(budget, 45)
        assert (budget.held, budget.waiting) == (1090, 10)
        for size in (0, 10):
            assert (await ask(budget, size)).done(), "it fits in what is left of the reserve"
        large.release()
        assert (budget.held, budget.waiting) == (12 * 45 + 10, 0)

    asyncio.run(main())


@pytest.mark.parametrize(("overdue_s", "order"), [(1000, [603, 602, 601]), (-1, [601, 602, 603])])
def test_waiters_go_by_priority_and_arrival_until_they_are_overdue(monkeypatch, overdue_s, order):
    async def main():
        budget = Budget(1000, reserve=0)
        await budget.take(1000)
        await ask(budget, 601, arrived=2)
        await ask(budget, 602, arrived=1)
        await ask(budget, 603, arrived=3, priority="high")
        for size in order:
            budget.holding[0].release()
            assert budget.held == size

    monkeypatch.setattr(budgets, "OVERDUE_S", overdue_s)
    asyncio.run(main())


def test_a_caller_that_leaves_gives_up_its_place_but_its_thread_keeps_its_share():
    async def main():
        budget, may_end = Budget(1000, reserve=0), threading.Event()
        running = asyncio.create_task(budget.run(900, may_end.wait))
        waiting = await ask(budget, 900)
        for task in (waiting, running):
            task.cancel()
        await asyncio.wait([waiting, running])
        state = budget.held, budget.waiting
        may_end.set()
        assert state == (900, 0)
        await budget.take(800)
        assert budget.held == 800

    asyncio.run(main())
