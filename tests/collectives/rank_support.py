"""What the scripts that tests run on ranks share. Their usage is `SCRIPT SCENARIO,... [LAYOUT]`.

A layout such as `abab` gives each rank a pretended host, and a digit after a letter is that rank's
NUMA domain. Without one, the hosts are the real ones. More pairs of scenarios and a layout may
follow, which share the world, since starting the ranks takes longer than most scenarios.
"""

import re
import socket
import sys
from itertools import zip_longest

from mpi4py import MPI

from ranktide.collectives import discovery

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size


def segments():
    with open("/proc/self/maps") as maps:
        return {line.split()[4] for line in maps if "/dev/shm/#" in line}


def same_everywhere(value):
    return len(set(WORLD.allgather(value))) == 1


def pretend(layout):
    host, domain = re.findall(r"([a-z])(\d?)", layout)[RANK]
    discovery.node_identity = lambda: (host, socket.gethostname())
    discovery.numa_domain = lambda: int(domain or -1)


def main(scenarios):
    for names, layout in zip_longest(sys.argv[1::2], sys.argv[2::2]):
        if layout:
            pretend(layout)
        for name in names.split(","):
            try:
                scenarios[name]()
            except BaseException as error:
                error.add_note(f"In the scenario {name}, with the layout {layout}.")
                raise
        WORLD.Barrier()
    if RANK == 0:
        print("passed")
