import os
from pathlib import Path

import ranktide.workers
from ranktide.workers.ipc.memfd import memory_file


def test_a_memory_file_holds_data_and_stays_out_of_programs():
    with open(memory_file("test"), "w+b", 0) as file:
        file.write(b"data")
        assert os.pread(file.fileno(), 9, 0) == b"data"
        assert not os.get_inheritable(file.fileno())


def test_nothing_calls_what_the_pythons_of_conda_and_uv_lack():
    root = Path(ranktide.workers.__file__).parents[1]
    packages = ("checkpoints", "collectives", "orchestrator", "slurm", "streams", "workers")
    sources = [path for package in packages for path in (root / package).rglob("*.py")]
    assert sources
    for call in ("os.memfd_create(", "os.pidfd_open(", "os.copy_file_range("):
        assert not [path for path in sources if call.encode() in path.read_bytes()]
