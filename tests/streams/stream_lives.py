"""One life of a reader of several ranks: restore, read, save, read on, and be killed.

    stream_lives.py FOLDER LIFE

Every case is a stream of its own. Rank 0 also plays the controller and the members.
"""

import os
import pickle
import signal
import sys
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import stream_rig
from stream_rig import LARGE, SMALL, check, identities

from ranktide.streams import Fifo, Firo, Reservoir
from ranktide.streams.protocol.host import StreamProgress

COUNTS = [30, 1, 0, 45, 12, 12, 12, 50, 7, 31]
LIVES = 3
#: Buffer, sample width, and batch size or None to read by sample.
CASES = {
    "fifo batches": (Fifo(8), SMALL, 3),
    "firo batches": (Firo(12, threshold=6), LARGE, 3),
    "reservoir batches": (Reservoir(12, threshold=4, min_uses=3), SMALL, 4),
    "fifo samples": (Fifo(4), LARGE, None),
    "firo samples": (Firo(6, threshold=2), SMALL, None),
}


def read(reader, size, count):
    """Some samples or batches, or with no count all the rest."""
    if size is None:
        return [check(sample.member, sample.index, sample) for sample in islice(reader, count)]
    return [each for batch in islice(reader.batches(size), count) for each in identities(batch)]


def live(comm, ends, case, parts, last):
    buffer, width, size = CASES[case]
    rig = ends.enter_context(stream_rig.stream(buffer, comm=comm))
    rig.restore(parts)
    reader, fed = rig.reader, None
    record = {"announced": rig.host.announced, "progress": [reader.progress]}
    if comm.rank == 0:
        fed = rig.members_left(COUNTS, width)
    if last and size is None:
        # Ranks that read by sample do not tell each other of the end.
        if fed:
            fed.add_done_callback(lambda _: (FOLDER / case).touch())
        else:
            reader._distributor.progress = lambda: StreamProgress(0, None, (FOLDER / case).exists())
    record["peeked"] = identities(reader.peek(3))
    record["seen"] = []
    for _ in range(1 if last else 3):
        record["seen"] += read(reader, size, None if last else 3 * getattr(buffer, "min_uses", 1))
        record["progress"].append(reader.progress)
        comm.barrier()
        record["part"] = reader.checkpoint_part()
    assert not (last and fed) or fed.result() is None
    records = comm.gather(record)
    if not last and size:
        read(reader, size, 1)
    return records


if __name__ == "__main__":
    from mpi4py import MPI

    comm, FOLDER, life = MPI.COMM_WORLD, Path(sys.argv[1]), int(sys.argv[2])
    before = pickle.loads((FOLDER / str(life - 1)).read_bytes()) if life else {}
    with ExitStack() as ends:
        results = {
            case: live(
                comm, ends, case, [r["part"] for r in before.get(case, [])], life == LIVES - 1
            )
            for case in CASES
        }
        if comm.rank == 0:
            (FOLDER / str(life)).write_bytes(pickle.dumps(results))
        comm.barrier()
        if life < LIVES - 1:
            os.kill(os.getpid(), signal.SIGKILL)
    print("survived")
