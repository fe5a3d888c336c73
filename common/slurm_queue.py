"""Whether a Slurm job has ended. It is here because checkpoints, too, must ask."""

import os
import re
import subprocess

from .launch.environment import step_environment

TIMEOUT_S = 10


def job_has_ended(job_id: str) -> bool:
    """False if Slurm does not answer, or if the id is not of Slurm's form."""
    if not re.fullmatch(r"\d+(_\d+)?", job_id):
        return False
    # By default squeue lists only jobs that have not ended. Its variables would filter further.
    query = ["squeue", "--noheader", "--all", f"--jobs={job_id}"]
    env = {k: v for k, v in step_environment(os.environ).items() if not k.startswith("SQUEUE_")}
    try:
        done = subprocess.run(query, env=env, input=b"", capture_output=True, timeout=TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return b"Invalid job id specified" in done.stderr if done.returncode else not done.stdout
