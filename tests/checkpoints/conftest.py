import shutil
import tempfile

import pytest

from ranktide.checkpoints.memory import housekeeping


@pytest.fixture(autouse=True)
def private_memory(monkeypatch):
    """Real shared memory, which no other test sees and which is freed whatever happens."""
    root = tempfile.mkdtemp(prefix="ranktide-test-", dir="/dev/shm")
    monkeypatch.setenv(housekeeping.ROOT_VARIABLE, root)
    yield root
    shutil.rmtree(root)
