"""A surrogate's inference through `map`, against a bare PyTorch loop on the same cores.

python benchmarks/inference.py [--quick] [--rounds N] [--cores N] [--hidden N]

The bare loop has one process for each core, which is given its share of the points as one tensor
and drops its outputs. `map` also makes the design, hands each batch over as a list of dicts, and
returns or keeps the outputs. Both have torch imported before the clock starts and the allocator
settings of a batch task, and give the model as many rows at a time as suit the bare loop best.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import chain

import numpy as np
import psutil
import torch

from ranktide.orchestrator import Run, Space, task
from ranktide.workers.calls.batches import keep_freed_memory

BATCH, INPUTS, OUTPUTS = 4096, 4, 16
ROWS_TRIED = (256, 1024, BATCH)
SPACE = Space(**{f"p{n}": (-1, 1) for n in range(INPUTS)})


def new_net(hidden):
    nn = torch.nn
    middle = [layer for _ in range(2) for layer in (nn.Linear(hidden, hidden), nn.SiLU())]
    return nn.Sequential(nn.Linear(INPUTS, hidden), nn.SiLU(), *middle, nn.Linear(hidden, OUTPUTS))


def bare_loop(hidden, count, rows):
    """Its wall and CPU seconds."""
    torch.set_num_threads(1)
    keep_freed_memory()
    net, inputs = new_net(hidden), torch.rand(count, INPUTS)
    began, spent = time.perf_counter(), time.process_time()
    with torch.inference_mode():
        for batch in inputs.split(rows):
            net(batch)
    return time.perf_counter() - began, time.process_time() - spent


def best_rows(hidden):
    def cost(rows):
        return min(bare_loop(hidden, 2 * BATCH, rows)[1] for _ in range(3))

    return min(ROWS_TRIED, key=cost)


def forward(points, net, rows):
    values = np.fromiter(chain.from_iterable(map(dict.values, points)), np.float32)
    inputs = torch.from_numpy(values.reshape(len(points), INPUTS))
    with torch.inference_mode():
        return torch.cat([net(part) for part in inputs.split(rows)])


@task(batch=BATCH)
def peak(points, net, rows):
    return forward(points, net, rows).amax(dim=1).numpy()


@task(batch=BATCH)
def field(points, net, rows, out):
    out.put_many(field=forward(points, net, rows))


def returned(run, design, **shared):
    assert len(list(run.map(peak, design, **shared))) == len(design)


def kept(run, design, **shared):
    with run.stream(f"fields {len(run.status().streams)}", keep=True) as fields:
        run.map(field, design, out=fields.writer, **shared)
    assert len(fields.dataset()) == len(design)


def timed(work):
    """Wall seconds, and the CPU seconds of this process and of all below it."""

    def cpu():
        me = psutil.Process()
        return sum(sum(p.cpu_times()[:4]) for p in [me, *me.children(recursive=True)])

    spent, began = cpu(), time.perf_counter()
    work()
    return time.perf_counter() - began, cpu() - spent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cores", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--hidden", type=int, default=512, help="the width of the three layers")
    flags = parser.parse_args()
    cores, hidden = flags.cores, flags.hidden
    count, repeats = (2**16, 1) if flags.quick else (2**20, flags.rounds)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    net, times = new_net(hidden), {"bare loop": [], "map, returned": [], "map, kept": []}
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        run = stack.enter_context(Run(folder, cpus=cores, quiet=True))
        spawn = multiprocessing.get_context("spawn")
        pools = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(cores)]
        rows = pools[0].submit(best_rows, hidden).result()

        def bare(count):
            shares = [pool.submit(bare_loop, hidden, count // cores, rows) for pool in pools]
            walls, cpus = zip(*(share.result() for share in shares), strict=True)
            return max(walls), sum(cpus)

        bare(4 * cores * BATCH)
        returned(run, SPACE.sobol(4 * cores * BATCH), net=net, rows=rows)
        for seed in range(1, repeats + 1):
            design = SPACE.sobol(count, seed=seed)
            times["bare loop"].append(bare(count))
            for name, way in (("map, returned", returned), ("map, kept", kept)):
                times[name].append(timed(partial(way, run, design, net=net, rows=rows)))
    weights = sum(parameter.numel() for parameter in net.parameters())
    print(f"{count:,} points, {weights:,} weights, {rows} rows at a time, {cores} core(s)")
    print(f"medians of {repeats}")
    medians = {n: list(map(statistics.median, zip(*t, strict=True))) for n, t in times.items()}
    bare_wall, bare_cpu = medians["bare loop"]
    for name, (wall, cpu) in medians.items():
        print(
            f"{name:14} {wall:6.2f} s  {count / wall:9,.0f} points/s  {bare_wall / wall:4.0%} of "
            f"the bare loop; {cpu:6.2f} CPU s, {bare_cpu / cpu:4.0%}"
        )


if __name__ == "__main__":
    main()
