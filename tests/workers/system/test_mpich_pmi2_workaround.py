import sys

PROGRAM = """
from ranktide.workers.system.mpich_pmi2_workaround import gaps_filled

texts = ["x" * (600 + n % 300) for n in range(4000)]
del texts[::2]
with gaps_filled():
    from mpi4py import MPI
print(MPI.COMM_WORLD.allreduce(1))
"""


def test_mpich_starts_under_srun_when_the_heap_has_gaps_between_texts(testbed):
    done = testbed.exec("srun", "-N3", "-n3", "-K", "--mpi=pmi2", sys.executable, "-c", PROGRAM)
    assert done.stdout.split() == ["3"] * 3
