"""How to tell Ranktide's own source and threads from the user's."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
"""In an editable install this folder also holds tests and examples, which count as user code."""
PACKAGES = ("checkpoints", "collectives", "common", "orchestrator", "slurm", "streams", "workers")
THREAD_PREFIX = "ranktide-"
