"""A small study, and ways to run `ranktide` on it, here or on a testbed's login node."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import Future

from support import BIN, wait_until

# Member 0 is done at once, and member 1 holds until the file `go` exists.
STUDY = """
import json, os, sys, time
from pathlib import Path
from ranktide.orchestrator import Run, task, workflow
from ranktide.workers import context

Path("imported").touch()

@task
def member(number, home):
    print(f"member {number} speaks")
    (context().directory / "field.txt").write_text("data")
    with open(f"{home}/calls", "a") as calls:
        print(number, file=calls)
    while number and not os.path.exists(f"{home}/go"):
        assert not context().stopping
        time.sleep(0.02)
    print(f"member {number} is done")

@workflow
def study(run: Run, words: list[str] | None = None, fail: bool = False, count: int = 2):
    Path("seen").write_text(json.dumps([words, os.environ.get("SLURM_JOB_NAME")]))
    for number in range(count):
        run.submit(member, number, os.getcwd()).result()
    if fail:
        raise ValueError("the study went wrong")
    print("the study is over")

if __name__ == "__main__":
    study.main()
"""


class Desk:
    """A folder with the study in it."""

    def __init__(self, home, cluster=None):
        self.home, self.cluster = home, cluster
        self.run = home / "runs" / "study"
        self.env = {"XDG_CONFIG_HOME": str(home / "config"), "RANKTIDE_PROFILE": ""}
        home.mkdir(exist_ok=True)
        (home / "study.py").write_text(STUDY)

    def ranktide(self, *words, expect=0):
        argv = [BIN / "ranktide", *words]
        if self.cluster:
            done = self.cluster.exec(*argv, cwd=self.home, env=self.env, check=False, timeout_s=120)
        else:
            options = {"cwd": self.home, "env": os.environ | self.env, "errors": "replace"}
            done = subprocess.run(argv, capture_output=True, timeout=60, **options)
        assert expect in (None, done.returncode), f"{done.returncode}: {done.stdout}{done.stderr}"
        return done

    def refusal(self, *words, expect=1):
        message = self.ranktide(*words, expect=expect).stderr
        assert message.startswith("ranktide: ") and message.count("\n") == 1, message
        return message

    def status(self):
        return json.loads(self.ranktide("status", self.run, "--json").stdout)

    def wait_for(self, state):
        def reached():
            return (status := self.status())["state"] == state and status

        return wait_until(reached, f"the state {state}", 60)

    def start(self, *flags, **options):
        argv = [sys.executable, "study.py", *flags]
        return subprocess.Popen(argv, cwd=self.home, stderr=subprocess.DEVNULL, **options)

    def calls(self):
        path = self.home / "calls"
        return path.read_text().split() if path.exists() else []

    def wait_until_held(self, times=1):
        wait_until(lambda: self.calls().count("1") == times, "the second member", 60)

    def release(self):
        (self.home / "go").touch()

    def stand_in(self, name, body):
        """Put a shell script first on PATH. Give its path, so that the test can remove it."""
        path = self.home / "bin" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        self.env["PATH"] = os.pathsep.join([str(path.parent), str(BIN), os.environ["PATH"]])
        return path


def in_background(function, *args, **kwargs):
    future = Future()

    def call():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future
