"""One rank's saves, beside a plain copy, `torch.save` and DCP's `async_save`.

    python benchmarks/checkpoints.py [large] [small] [scale] [--rounds 5]

Each round times every method once, so that they all meet the same load. Two rounds before them
warm every method's buffers. See checkpoints_ranks.py for parity and for the slowdown.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

from ranktide.checkpoints import Checkpointer
from ranktide.checkpoints.host import CheckpointHost


class Counting(CheckpointHost):
    """A host that keeps the count of shared memory."""

    held = 0

    def stopping(self):
        return False

    def notify(self, text):
        pass

    def holding(self, bytes_in_shared_memory):
        self.held = bytes_in_shared_memory


def methods(state, folder, checkpoints):
    """Each starts a save, and gives a function that returns when it is safe."""
    sources = [tensor.numpy() for tensor in state.values()]
    warm = [np.ones_like(source) for source in sources]
    writer = dcp.FileSystemWriter(folder / "dcp", cache_staged_state_dict=True)
    # Left to make its own staging buffer, DCP pins it, which needs a GPU.
    writer.state_dict_cache = {name: tensor.clone() for name, tensor in state.items()}

    def copy():
        for target, source in zip(warm, sources, strict=True):
            np.copyto(target, source)
        return lambda: None

    def ranktide():
        checkpoints.save(1, state)
        return checkpoints.wait

    def torch_save():
        with open(folder / "state.pt", "wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        return lambda: None

    def async_save():
        return dcp.async_save(state, storage_writer=writer, no_dist=True).result

    def to_disk():
        checkpoints.save(1, state)
        return checkpoints.flush

    names = "warm copy", "Ranktide", "torch.save", "DCP", "Ranktide, flushed"
    return dict(zip(names, (copy, ranktide, torch_save, async_save, to_disk), strict=True))


def compare(title, state, rounds):
    """Prints the medians, and returns those of the time blocked."""
    times = defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as folder,
        Checkpointer(None, Path(folder, "c"), disk=False, keep=1, host=Counting()) as checkpoints,
    ):
        ways = methods(state, Path(folder), checkpoints)
        for _ in range(2 + rounds):
            for name, start in ways.items():
                began = time.perf_counter()
                finish = start()
                blocked = time.perf_counter() - began
                finish()
                times[name].append((blocked, time.perf_counter() - began))
    print(f"{title:28}{'blocked, ms':>14}{'until safe, ms':>16}")
    medians = {name: np.median(pairs[2:], axis=0) * 1000 for name, pairs in times.items()}
    for name, (blocked, safe) in medians.items():
        print(f"  {name:26}{blocked:14.1f}{safe:16.1f}")
    print(f"  Ranktide's very first save blocked {times['Ranktide'][0][0] * 1000:.0f} ms")
    return {name: blocked for name, (blocked, _) in medians.items()}


def large(rounds):
    blocked = compare("1 GiB in 16 tensors", tensors(16, 64 << 20), rounds)
    print(f"  blocked: {blocked['Ranktide'] / blocked['warm copy']:.2f} of a copy (target 1.25)")


def small(rounds):
    blocked = compare("10,000 tensors of 4 KiB", tensors(10_000, 4096), rounds)
    print(f"  blocked: {blocked['Ranktide'] / blocked['DCP']:.2f} of DCP's (target 0.25)")


def scale(rounds):
    for title, shapes in (
        ("10 times the bytes", [(16, 10 << 20), (16, 100 << 20)]),
        ("10 times the tensors", [(2000, 4096), (20_000, 4096)]),
    ):
        states, hosts = [tensors(*shape) for shape in shapes], [Counting(), Counting()]
        with tempfile.TemporaryDirectory() as folder:
            savers = [
                Checkpointer(None, Path(folder, str(i)), disk=False, host=host)
                for i, host in enumerate(hosts)
            ]
            times = [[], []]
            for _ in range(2 + 3 * rounds):
                for saver, state, taken in zip(savers, states, times, strict=True):
                    began = time.perf_counter()
                    saver.save(1, state)
                    saver.wait()
                    taken.append(time.perf_counter() - began)
            memory = hosts[1].held / hosts[0].held
            for saver in savers:
                saver.close()
        less, more = (statistics.median(taken[2:]) * 1000 for taken in times)
        print(
            f"{title}: {less:.1f} to {more:.1f} ms until committed, {more / less:.1f} times; "
            f"shared memory {memory:.1f} times (target 12)"
        )


def tensors(count, nbytes):
    return {f"layer{i}.weight": torch.rand(nbytes // 4) for i in range(count)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["large", "small", "scale"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch")
    for part in options.parts:
        {"large": large, "small": small, "scale": scale}[part](options.rounds)
