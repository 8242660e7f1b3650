import asyncio
import contextlib

from deployments.generation.rebalancing import Rebalancer
from deployments.scheduling.ticket import Ticket


def test_the_most_urgent_waiting_run_moves_whenever_a_replica_is_idle():
    async def main():
        replicas = [1]
        rebalancer, calls, runs = Rebalancer(lambda: replicas[0]), [], []
        for index, priority in enumerate(["normal", "normal", "normal", "high"]):
            calls.append(contextlib.ExitStack())
            runs.append(
                calls[-1].enter_context(rebalancer.tracking(Ticket(priority=priority, arrived=index)))
            )
            rebalancer.arrived(runs[-1], "a", running=index == 0)

        def asked():
            return [index for index, run in enumerate(runs) if run.move.is_set()]

        assert asked() == []
        replicas[0] = 2
        rebalancer.check()
        assert asked() == [3]
        for again in ([3], [3], [3], []):  # it misses, and after four tries they become rare
            runs[3].move.clear()
            rebalancer.arrived(runs[3], "a", running=False)
            assert asked() == again
        rebalancer.arrived(runs[3], "b", running=True)
        assert asked() == []
        calls[3].close()
        assert asked() == [1]

    asyncio.run(main())
