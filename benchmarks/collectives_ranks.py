"""What the ranks of collectives.py and collectives_network.py run. Rank 0 prints JSON lines."""

import json
import os
import socket
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ranktide.collectives import Communicator
from ranktide.collectives.tuning import measure
from ranktide.workers.system.mpich_pmi2_workaround import gaps_filled

with gaps_filled():
    from mpi4py import MPI

WORLD = MPI.COMM_WORLD
PIECE_VALUES = 2**19 // 4


def report(**facts: Any) -> None:
    if WORLD.rank == 0:
        print(json.dumps(facts), flush=True)


def in_pieces(x: Any) -> None:
    for at in range(0, len(x), PIECE_VALUES):
        WORLD.Allreduce(MPI.IN_PLACE, x[at : at + PIECE_VALUES])


def with_gloo(x: Any) -> Callable[[], object]:
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        spread = len(set(WORLD.allgather(socket.gethostname()))) > 1
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0" if spread else "lo"
        store = dist.FileStore(os.environ["GLOO_STORE"], WORLD.size)
        dist.init_process_group("gloo", store=store, rank=WORLD.rank, world_size=WORLD.size)
    return partial(dist.all_reduce, torch.from_numpy(x))


def compare(
    comm: Communicator, collective: str, nbytes: int, rounds: int, extras: list[str]
) -> None:
    x, out = measure.buffers(collective, nbytes, WORLD.size)
    contenders = {
        "ours": measure.own_call(comm, collective, x, out),
        "MPI": measure.library_call(WORLD, collective, x, out),
    }
    for extra in extras:
        if extra == "shared":
            shared = comm.empty(x.shape, x.dtype)
            shared[...] = 1
            contenders[extra] = partial(comm.allreduce, shared)
        elif extra == "pieces":
            contenders[extra] = partial(in_pieces, x)
        elif extra == "gloo":
            contenders[extra] = with_gloo(x)
        else:
            contenders[extra] = partial(comm.allreduce, x, "sum", extra)
    seconds = measure.latencies(WORLD, contenders, rounds, barrier=comm.barrier)
    report(collective=collective, nbytes=nbytes, seconds=seconds)


def link_bytes(comm: Communicator, nbytes: int) -> None:
    """What the busiest node sends for one allreduce, with headers and acknowledgements."""
    counter, x = Path("/sys/class/net/eth0/statistics/tx_bytes"), np.zeros(nbytes // 4, "f4")
    comm.allreduce(x)
    comm.barrier()
    before = int(counter.read_text())
    comm.barrier()
    for _ in range(3):
        comm.allreduce(x)
    comm.barrier()
    report(
        link_bytes=comm.allreduce(np.array((int(counter.read_text()) - before) / 3), "max").item()
    )


def overlap(comm: Communicator, nbytes: int, rounds: int) -> None:
    x, matrix = np.zeros(nbytes // 4, "f4"), np.ones((192, 192), "f4")

    def timed(work: Callable[[], object]) -> float:
        comm.barrier()
        start = time.perf_counter()
        work()
        return float(comm.allreduce(np.array(time.perf_counter() - start), "max"))

    def repeated(step: Callable[[], object], count: int) -> None:
        for _ in range(count):
            step()

    def beside(compute: Callable[[], object]) -> None:
        handle = comm.iallreduce(x)
        compute()
        handle.wait()

    transfer = partial(comm.allreduce, x)
    steps = {"matrix products": lambda: matrix @ matrix, "pure Python": lambda: sum(range(300))}
    for name, step in steps.items():
        step_s = min(timed(partial(repeated, step, 200)) for _ in range(5)) / 200
        compute = partial(repeated, step, round(min(timed(transfer), timed(transfer)) / step_s))
        works = (transfer, compute, partial(beside, compute))
        samples = [[timed(work) for work in works] for _ in range(rounds)]
        report(overlap=name, seconds=[statistics.median(one) for one in zip(*samples, strict=True)])


if __name__ == "__main__":
    with Communicator(WORLD, timeout=300) as communicator:
        for function, *arguments in json.loads(sys.argv[1]):
            globals()[function](communicator, *arguments)
    report(finished=True)
