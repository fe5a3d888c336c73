"""`Run.dask`: a Dask scheduler in the workflow's process, and workers on the run's slots."""

import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import dask
import distributed
import msgspec

from ranktide.common.options import seconds, whole_number
from ranktide.common.package import THREAD_PREFIX
from ranktide.common.run_folder import RunFolder
from ranktide.workers.protocol import messages as p

from ..control.calls.internal_calls import InternalCallSpec
from ..control.controller import Controller
from ..errors import RunError
from ..frontend.call_builder import CallBuilder
from ..scheduling.events import Demand
from ..scheduling.resources import Shape
from .certificate import private_security
from .worker import NO_DASHBOARD, OVERRIDES, DaskSettings, serve
from .worker_slots import DaskWorkers

NAME = "ranktide-dask"
LONGEST_PAUSE_S = 30
_FIRST, _LAST = 1 << 30, -(1 << 30)
_NOTICE_AFTER_S = 5
_LOOK_EVERY_S = 0.25
_RETURN_S = 60


@contextmanager
def dask_client(
    controller: Controller,
    builder: CallBuilder,
    folder: RunFolder,
    cpus: int | None,
    timeout: float | str,
) -> Iterator[distributed.Client]:
    timeout_s = seconds("timeout", timeout)
    cpus = None if cpus is None else whole_number("cpus", cpus, 1)
    specs = _worker_specs(builder, controller.cpus, cpus)
    hosts = msgspec.json.decode(folder.agent_settings.read_bytes(), type=p.AgentSettings).hosts
    with ExitStack() as stack:
        spill_folder = dask.config.get("temporary-directory", None)
        if not spill_folder:
            spill_folder = tempfile.mkdtemp(prefix="dask-", dir=folder.scratch)
            stack.callback(shutil.rmtree, spill_folder, ignore_errors=True)
        security = private_security()
        config = dict(dask.config.config)
        cluster = stack.enter_context(_scheduler(hosts, security))
        listeners = (listener.contact_address for listener in cluster.scheduler.listeners)
        addresses = dict(zip(hosts, listeners, strict=True))
        settings = DaskSettings(addresses, security, config, spill_folder, LONGEST_PAUSE_S)
        workers = DaskWorkers(specs, settings)
        stack.callback(_give_back, controller, workers)
        controller.post(workers.begin)
        # Or Dask would compute in this process once the watchdog has closed the client.
        stack.enter_context(dask.config.set(scheduler="dask.distributed"))
        client = distributed.Client(cluster, set_as_default=True)  # type: ignore[no-untyped-call]
        watchdog = _WorkerWatchdog(controller, workers, cluster.scheduler, client, timeout_s)
        stack.callback(watchdog.close)
        watchdog.await_worker()
        try:
            yield client
        except BaseException as error:
            if watchdog.error and not isinstance(error, KeyboardInterrupt):
                raise watchdog.error from error
            raise


def _worker_specs(builder: CallBuilder, total: int, cpus: int | None) -> list[InternalCallSpec]:
    """Workers that were asked for go ahead of the run's queue. Of the others, only one does."""
    if cpus and cpus > total:
        raise ValueError(f"Dask cannot borrow {cpus} CPUs from a run that has {total}.")
    specs = []
    for priority, count in ((_FIRST, cpus or 1), (_LAST, 0 if cpus else total - 1)):
        spec = builder.internal_call(NAME, serve, Demand(Shape(fresh=True), priority))
        specs += [spec] * count
    return specs


@contextmanager
def _scheduler(hosts: list[str], security: Any) -> Iterator[Any]:
    options = {"host": hosts, "port": 0, "protocol": "tls", "security": security, **NO_DASHBOARD}
    with dask.config.set(OVERRIDES):
        cluster: Any = distributed.SpecCluster(  # type: ignore[no-untyped-call]
            scheduler={"cls": distributed.Scheduler, "options": options},
            security=security,
            silence_logs=logging.WARNING,
        )
    with cluster:
        cluster.loop.add_callback(cluster.scheduler.http_server.stop)
        yield cluster


def _give_back(controller: Controller, workers: DaskWorkers) -> None:
    controller.post(workers.end)
    deadline = time.monotonic() + _RETURN_S
    while not (workers.returned.wait(0.1) or controller.ended.is_set()):
        if time.monotonic() > deadline:  # a silent node's slots return when it is given up
            return


class _WorkerWatchdog:
    """Dask waits for ever when it has no workers, so this closes the client, and says why."""

    def __init__(
        self,
        controller: Controller,
        workers: DaskWorkers,
        scheduler: Any,
        client: Any,
        timeout_s: float,
    ) -> None:
        self.error: BaseException | None = None
        self._controller, self._workers = controller, workers
        self._scheduler, self._client = scheduler, client
        self._timeout_s = timeout_s
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"{THREAD_PREFIX}dask", daemon=True)
        self._thread.start()

    def await_worker(self) -> None:
        while not self._scheduler.workers:
            time.sleep(0.02)
            if self.error:
                raise self.error

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._client.close()

    def _run(self) -> None:
        served_at, noticed = time.monotonic(), False
        while not self._closing.wait(_LOOK_EVERY_S):
            self._controller.post(self._workers.tick)
            if self._scheduler.workers:
                served_at, noticed = time.monotonic(), False
            waited_s = time.monotonic() - served_at
            if error := self._find_error(waited_s):
                return self._end_waits(error)
            if waited_s > _NOTICE_AFTER_S and not noticed and not self._workers.holds_slots:
                noticed = True
                self._controller.notice("Dask waits for a slot, as the run's tasks hold all.")

    def _end_waits(self, error: BaseException) -> None:
        self.error, client = error, self._client
        loop = client.loop
        client.close()
        # Closing cancels the futures, but not one that the workflow makes at that moment.
        while not self._closing.wait(_LOOK_EVERY_S):
            for state in list(client.futures.values()):
                loop.add_callback(state.cancel)

    def _find_error(self, waited_s: float) -> BaseException | None:
        controller, workers = self._controller, self._workers
        if controller.halted_by and controller.ended.is_set():
            return controller.halted_by.error
        last = f" The last to end: {workers.last_failure.summary}" if workers.last_failure else ""
        if workers.exhausted:
            return RunError(f"Dask's workers keep dying, so none is left.{last}")
        if waited_s <= self._timeout_s:
            return None
        if workers.holds_slots:
            return RunError(f"No Dask worker connected within {self._timeout_s:g} s.{last}")
        return RunError(
            f"Dask got no slot within {self._timeout_s:g} s, as the run's tasks hold all of them. "
            "Wait for those tasks first, allocate more CPUs, or give run.dask a longer timeout."
        )
