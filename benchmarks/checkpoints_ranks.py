"""Saves with parity, on the Slurm testbed, which needs root (see tests/testbed/README.md).

    python benchmarks/checkpoints_ranks.py protection [--megabytes 100] [--rounds 7]
    python benchmarks/checkpoints_ranks.py slowdown [--rounds 3]

`protection` has 4 nodes as 3+1 on unshaped links, beside DCP's `async_save` and `torch.save`. Bytes
are counted at each node's network card. `slowdown` has 2 nodes, so that each rank has a core of a
2-core machine, and alternates 10 s of training with one save and 10 s with none.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

from ranktide.workers.system.mpich_pmi2_workaround import gaps_filled

MIB = 1 << 20


def launch(options):
    tests = Path(__file__).resolve().parent.parent / "tests"
    sys.path[:0] = [str(tests), str(tests / "testbed")]
    from slurm_testbed import Cluster

    nodes = 4 if options.part == "protection" else 2
    cluster = Cluster(nodes=nodes, cpus=2, settings={"SlurmdTimeout": 300})
    try:
        with tempfile.TemporaryDirectory() as folder:
            program = sys.executable, "-m", "mpi4py", Path(__file__).resolve(), *sys.argv[1:]
            step = "srun", f"-N{nodes}", "--mpi=pmi2", "-K", *program, "--folder", folder
            print(cluster.exec(*step, env={"OMP_NUM_THREADS": "1"}, timeout_s=900).stdout, end="")
    finally:
        cluster.down()


def barrier(comm):
    """It sleeps, so that a rank that is done takes no core from one that is not."""
    request = comm.Ibarrier()
    while not request.Test():
        time.sleep(0.0005)


def sent_bytes():
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


def status_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def protection(comm, options):
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp

    from ranktide.checkpoints import Checkpointer

    folder, nbytes = Path(options.folder), options.megabytes * 10**6
    state = {f"rank{comm.rank}.layer{i}": torch.rand(nbytes // 80) for i in range(20)}
    checkpoints = Checkpointer(comm, folder / "ranktide", parity=1, disk=False)

    def ranktide():
        checkpoints.save(1, state)
        checkpoints.wait()

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("VmRSS")
    for _ in range(3):
        ranktide()
    checkpoints.flush()
    slots = 2 * nbytes * 4 / 3
    beyond = max(comm.allgather(status_bytes("VmHWM") - before - slots))

    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    store = dist.FileStore(str(folder / "store"), comm.size)
    dist.init_process_group("gloo", store=store, rank=comm.rank, world_size=comm.size)
    writer = dcp.FileSystemWriter(folder / "dcp", cache_staged_state_dict=True)
    # Left to make its own staging buffer, DCP pins it, which needs a GPU.
    writer.state_dict_cache = {name: tensor.clone() for name, tensor in state.items()}

    def async_save():
        dcp.async_save(state, storage_writer=writer).result()

    def torch_save():
        with open(folder / f"{comm.rank}.pt", "wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())

    times, sent = defaultdict(list), []
    for _ in range(1 + options.rounds):
        for name, save in ("Ranktide", ranktide), ("DCP", async_save), ("torch.save", torch_save):
            barrier(comm)
            began, counter = time.perf_counter(), sent_bytes()
            save()
            taken = time.perf_counter() - began
            barrier(comm)
            if save is ranktide:
                sent.append(comm.allreduce(sent_bytes() - counter) / (comm.size * nbytes))
            times[name].append(max(comm.allgather(taken)))
    checkpoints.close()
    dist.destroy_process_group()
    medians = {name: statistics.median(taken[1:]) * 1000 for name, taken in times.items()}
    return (
        f"4 nodes of {options.megabytes} MB, ms until protected or durable: "
        + ", ".join(f"{name} {median:.0f}" for name, median in medians.items())
        + f"\n  {medians['Ranktide'] / medians['DCP']:.2f} of DCP's time (target 0.5)"
        + f"\n  {statistics.median(sent):.3f} network bytes per byte saved (target 1.05)"
        + f"\n  peak memory of saves and a flush: two slots with parity, {slots / MIB:.0f} MiB,"
        + f" and {beyond / MIB:.0f} MiB more (target 64)"
    )


def slowdown(comm, options):
    import torch

    from ranktide.checkpoints import Checkpointer

    net = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))
    optimizer, batch = torch.optim.Adam(net.parameters(), lr=0), torch.rand(64, 512)
    state = {f"layer{i}": torch.rand(options.megabytes * 10**6 // 80) for i in range(20)}
    checkpoints = Checkpointer(comm, Path(options.folder, "ranktide"))

    def window(saving):
        """Steps per second, and the share of the time that went to anything but the steps."""
        barrier(comm)
        began, steps, working_s = time.perf_counter(), 0, 0.0
        if saving:
            checkpoints.save(1, state)
        while (elapsed := time.perf_counter() - began) < 10:
            started = time.thread_time()
            optimizer.zero_grad()
            net(batch).square().mean().backward()
            optimizer.step()
            steps, working_s = steps + 1, working_s + time.thread_time() - started
        checkpoints.wait()
        return comm.allreduce(steps / elapsed), comm.allreduce(working_s / elapsed) / comm.size

    for _ in range(2):
        checkpoints.save(0, state)
    checkpoints.flush()
    pairs = [(window(False), window(True)) for _ in range(options.rounds)]
    checkpoints.close()
    by_steps = [100 * (plain[0] / saving[0] - 1) for plain, saving in pairs]
    by_time = [100 * (plain[1] / saving[1] - 1) for plain, saving in pairs]
    return "\n".join(
        f"Slowdown by {measure}: median {statistics.median(values):.1f}% of "
        f"{[round(value, 1) for value in values]} (target 3%)"
        for measure, values in (("steps done", by_steps), ("the loop's CPU time", by_time))
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["protection", "slowdown"])
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.folder is None:
        launch(options)
    else:
        with gaps_filled():
            from mpi4py import MPI

        warnings.filterwarnings("ignore", module="torch")
        report = {"protection": protection, "slowdown": slowdown}[options.part](
            MPI.COMM_WORLD, options
        )
        if MPI.COMM_WORLD.rank == 0:
            print(report)
