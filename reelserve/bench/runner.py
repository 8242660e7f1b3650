"""Sends the warm-ups and the rounds, and stops at the first that has a fault."""

import json
import queue
import threading
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from reelserve.bench.chart import chart
from reelserve.bench.checks import Checker, Record
from reelserve.bench.exchange import Exchange, send, step_dump
from reelserve.bench.folder import Run, scrub
from reelserve.bench.summary import summarise
from reelserve.bench.workload import Request
from reelserve.client.transport import ServiceError, Transport, Unreachable
from reelserve.files import BadInput

_FROM_THE_SERVER = ("effective", "cache", "stage_ms", "warnings", "faults")


class Runner:
    def __init__(self, run: Run, transport: Transport, answered: Callable[[Request], None]) -> None:
        self._run, self._transport, self._answered = run, transport, answered
        self._checker = Checker(run.workload, run.records)
        self._warm_ups = run.workload.warm_up(len(run.sittings))

    def requests_in(self, rounds: int) -> int:
        return sum(map(len, self._warm_ups)) + rounds * len(self._run.workload.round(0, 0))

    def add_rounds(self, seeds: Sequence[int]) -> None:
        """The folder is saved after each round, so an interrupted run keeps its complete rounds."""
        run = self._run
        self._warm_up()
        for seed in [] if run.faults else seeds:
            began = time.perf_counter()
            exchanges = self._send_all(run.workload.round(len(run.rounds), seed))
            seconds = time.perf_counter() - began
            # Decode only after the round, so that it takes no core from a local server that is being timed.
            records = [
                self._keep(exchange, f"{len(run.rounds) + 1}-{k + 1}") for k, exchange in enumerate(exchanges)
            ]
            run.records += records
            run.rounds.append({"seed": seed, "seconds": seconds})
            self._seal()
            if run.faults:
                return

    def _warm_up(self) -> None:
        run, records = self._run, list[Record]()
        for batch in self._warm_ups:
            exchanges = self._send_all(batch)
            error = exchanges[0].error
            if (
                not records
                and isinstance(error, ServiceError)
                and (isinstance(error, Unreachable) or error.status == 401)
            ):
                raise error  # there is no server to judge
            records += [self._scrubbed(self._checker.record(exchange)) for exchange in exchanges]
            if faults := [fault for record in records for fault in record["faults"]]:
                if run.rounds:
                    raise BadInput(f"{run.folder} is left as it was, because the warm-up found: {faults[0]}")
                break
        run.records += records
        run.sittings.append(datetime.now(UTC).isoformat(timespec="seconds"))
        run.server = self._checker.server and self._scrub(self._checker.server)
        if run.faults:
            self._seal()

    def _send_all(self, requests: Sequence[Request]) -> list[Exchange]:
        """In daemon threads, so that Ctrl-C need not wait for a server."""
        waiting, done = queue.SimpleQueue[int | None](), queue.SimpleQueue[tuple[int, Exchange]]()
        workers = min(self._run.workload.concurrency, len(requests))
        for index in [*range(len(requests)), *[None] * workers]:
            waiting.put(index)

        def work() -> None:
            while (index := waiting.get()) is not None:
                try:
                    done.put((index, send(self._transport, self._run.workload, requests[index])))
                except Exception as error:
                    done.put((index, Exchange(requests[index], error=error)))

        for _ in range(workers):
            threading.Thread(target=work, daemon=True).start()
        exchanges = {}
        for _ in requests:
            index, exchange = done.get()
            exchanges[index] = exchange
            self._answered(requests[index])
        return [exchanges[index] for index in range(len(requests))]

    def _keep(self, exchange: Exchange, name: str) -> Record:
        run, record = self._run, self._checker.record(exchange)
        if record["decoded"] and run.keeps_outputs:
            record["output"] = run.put(f"outputs/{name}.{record['decoded']['format']}", exchange.output)
        if record["decoded"] and run.workload.step_dumps:
            try:
                record["steps"] = run.put(f"steps/{name}.safetensors", step_dump(self._transport, exchange))
            except ServiceError as error:
                record["faults"].append(f"the step dump cannot be had: {error}")
        return self._scrubbed(record)

    def _scrubbed(self, record: Record) -> Record:
        return record | {name: self._scrub(record[name]) for name in _FROM_THE_SERVER}

    def _scrub(self, value: object) -> Record:
        return scrub(value, self._transport.key, self._transport.address.host)

    def _seal(self) -> None:
        summary = summarise(self._run)
        self._run.seal({"summary.json": json.dumps(summary, indent=1), "chart.svg": chart(summary)})
