"""A DDP step of 8.4 million parameters on 2 ranks of one node, on our backend and on gloo.

The overhead is a step's time less that of the same module with no DDP. The three take turns.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path


def on_ranks(store: str) -> None:
    import torch
    import torch.distributed as dist
    from mpi4py import MPI

    import ranktide.collectives.torch  # noqa: F401
    from ranktide.collectives.tuning.measure import latencies

    world = MPI.COMM_WORLD
    meeting = dist.FileStore(store, world.size)
    dist.init_process_group("ranktide", store=meeting, rank=world.rank, world_size=world.size)
    groups = {"ranktide": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    batch = torch.randn(32, 1024)

    def network() -> torch.nn.Module:
        return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8)))

    def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad(set_to_none=False)
        model(batch).square().mean().backward()
        optimizer.step()

    # Without views, DDP's own copying of gradients counts as overhead on either backend.
    for views in (False, True):
        parallel = partial(torch.nn.parallel.DistributedDataParallel, gradient_as_bucket_view=views)
        models = {name: parallel(network(), process_group=group) for name, group in groups.items()}
        steps = {
            name: partial(step, model, torch.optim.SGD(model.parameters(), 1e-3))
            for name, model in {"alone": network(), **models}.items()
        }
        seconds = latencies(world, steps, rounds=11, round_s=0.15)
        ours, gloos = (seconds[name] - seconds["alone"] for name in groups)
        if world.rank == 0:
            print(", ".join(f"{name} {value * 1e3:.1f} ms" for name, value in seconds.items()))
            print(f"Overhead with gradient_as_bucket_view={views}: {ours / gloos:.2f} of gloo's")
    dist.destroy_process_group()


def main() -> None:
    env = {"UCX_TLS": "self,sm", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    launcher = [Path(sys.executable).with_name("mpiexec.gforker"), "-n", "2"]
    with tempfile.TemporaryDirectory() as folder:
        command = [*launcher, sys.executable, "-m", "mpi4py", __file__, f"{folder}/store"]
        subprocess.run(command, env=os.environ | env, check=True, timeout=600)


if __name__ == "__main__":
    on_ranks(sys.argv[1]) if sys.argv[1:] else main()
