"""A rank of a trial launch. It joins its world as a task's rank does, and says what it sees."""

import os
import signal
import socket
import sys
from array import array

from ranktide.workers.rank.lockstep import Lockstep
from ranktide.workers.system.mpich_pmi2_workaround import gaps_filled
from ranktide.workers.system.processes import unlink_mpi_segments

# Large messages take another path than small ones, through registered memory on RDMA networks.
COUNT = 2**18


def main() -> None:
    signal.alarm(int(sys.argv[1]))  # in case its launcher is killed and leaves it behind
    with gaps_filled():
        world = Lockstep().world
    hosts = world.allgather(socket.gethostname())
    unlink_mpi_segments(os.getpid(), "mpich_shm")
    if world.size == 1:  # Open MPI leaves this to a launcher, and a lone rank has none
        unlink_mpi_segments(os.getpid(), "sm_segment|vader_segment")
    total = array("i", [0]) * COUNT
    world.Allreduce(array("i", [world.rank + 1]) * COUNT, total)
    right = total == array("i", [world.size * (world.size + 1) // 2]) * COUNT
    seen = f"{world.rank} {world.size} {hosts.count(socket.gethostname())} {int(right)}"
    os.write(1, f"\nranktide-rank {seen}\n".encode())


if __name__ == "__main__":
    main()
