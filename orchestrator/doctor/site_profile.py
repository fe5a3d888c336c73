"""Writes down, as a site profile, the settings under which the checks were passed."""

import os
import shlex
import tomllib
from collections.abc import Sequence

import tomli_w

from ranktide.slurm.profiles import Profile

from .findings import Check, Finding, failing_nodes

_JOB_VARIABLES = {"account": "SLURM_JOB_ACCOUNT", "partition": "SLURM_JOB_PARTITION"}


def write_profile(used: Profile, findings: Sequence[Finding]) -> str:
    """Start from the profile in use, and keep whatever of it was not seen to fail."""
    table = tomllib.loads(used.path.read_text("utf-8-sig")) if used.path else {}
    for key, variable in _JOB_VARIABLES.items():
        if value := _setting(f"{variable}_HET_GROUP_0") or _setting(variable):
            table[key] = value
    if "setup" not in table and (setup := _setup()):
        table["setup"] = "\n".join(setup) + "\n"
    if "SLURM_JOB_ID" in os.environ:
        for finding in findings:
            if finding.check is Check.MPI_LAUNCHER and "launcher" in finding.facts:
                table["launcher"] = finding.facts["launcher"]
        table["interface"] = used.interface or _setting("RANKTIDE_INTERFACE")
        if failing_nodes(findings, Check.NETWORK) and not used.interface:
            del table["interface"]
    failures = [check.value for check in Check if failing_nodes(findings, check)]
    lines = ["# Written by `ranktide doctor`. Save it as ~/.config/ranktide/default.toml"]
    lines += [f"# These checks failed: {', '.join(failures)}"] * bool(failures)
    settings = {key: value for key, value in table.items() if value != ""}
    return "\n".join([*lines, tomli_w.dumps(settings, multiline_strings=True)])


def _setup() -> list[str]:
    """Lmod and Environment Modules both list what is loaded, dependencies first."""
    modules = list(filter(None, _setting("LOADEDMODULES").split(":")))
    lines = [shlex.join(["module", "load", *modules])] if modules else []
    for name in ("MPI4PY_LIBMPI", "RANKTIDE_MEMORY_DIR"):
        if value := _setting(name):
            lines.append(f"export {name}={shlex.quote(value)}")
    return lines


def _setting(variable: str) -> str:
    """TOML cannot hold bytes that are not UTF-8."""
    value = os.environ.get(variable, "")
    return value if value.isprintable() else ""
