"""Reads the doctor's JSON, and breaks an installation without touching the real one."""

import json
import sysconfig

from support import BIN, ROOT

DOCTOR = [BIN / "ranktide", "doctor"]
# Whatever the machine, these are skipped or warn only for a reason that a test names.
MUST_PASS = {
    *("python", "folder", "clocks", "network", "mpi_library", "mpi_launcher", "limits"),
    *("native_code", "erasure_code"),
}


class Diagnosis:
    def __init__(self, done):
        assert done.stdout.startswith("{"), done.stdout + done.stderr
        whole = json.loads(done.stdout)
        self.checks = {check["name"]: check for check in whole["checks"]}
        self.text = "\n".join(map(str, whole["checks"]))
        assert whole["version"] == 1 and done.returncode == (0 if whole["ok"] else 1), self.text

    def expect(self, *failures, skipped=()):
        """Exactly these checks fail, each with a remedy, and the others were tried and pass."""
        verdicts = {name: check["verdict"] for name, check in self.checks.items()}
        assert {n for n in verdicts if verdicts[n] == "failed"} == set(failures), self.text
        assert all(verdicts[name] == "skipped" for name in skipped), self.text
        assert all(verdicts[n] == "passed" for n in MUST_PASS - {*failures, *skipped}), self.text
        assert verdicts["shared_memory"] != "skipped", self.text
        assert all(entry["remedy"] for name in failures for entry in self.found(name)), self.text

    def found(self, check, verdict="failed"):
        return [entry for entry in self.checks[check]["findings"] if entry["verdict"] == verdict]

    def says(self, check, text, remedy="", nodes=None, verdict="failed"):
        assert any(
            text in entry["text"] and remedy in entry["remedy"] and nodes in (None, entry["nodes"])
            for entry in self.found(check, verdict)
        ), self.text

    def blamed(self, check):
        return {node for entry in self.found(check) for node in entry["nodes"]}


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def ruin_native_code(site):
    """`site` goes on PYTHONPATH."""
    package = site / "ranktide" / "collectives"
    package.mkdir(parents=True)
    for module in (ROOT / "collectives").glob("*.py"):
        (package / module.name).symlink_to(module)
    (package / f"_native{sysconfig.get_config_var('EXT_SUFFIX')}").touch()


def ruin_erasure_code(site):
    for name in ("pyeclib/__init__.py", "pyeclib.libs/libisal.so"):
        (site / name).parent.mkdir(parents=True)
        (site / name).touch()
