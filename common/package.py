"""Where Ranktide's own source is."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
"""In an editable install it also holds the tests and examples, which count as the user's code."""
PACKAGES = ("checkpoints", "collectives", "common", "orchestrator", "slurm", "streams", "workers")
