"""A bash that runs `setup` lines, tells what they did, and then becomes the program."""

import os
import resource
import select
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..ipc.memfd import renumber

# -p keeps bash from running $BASH_ENV, which has run already.
PLAIN_BASH = ["/bin/bash", "-p"]
_FIRST_PRIVATE_FD = 20  # shell lines use lower numbers for their own redirections

_LIMITS = {  # ulimit's flag and unit for each
    resource.RLIMIT_CORE: ("c", 1024),
    resource.RLIMIT_DATA: ("d", 1024),
    resource.RLIMIT_FSIZE: ("f", 1024),
    resource.RLIMIT_MEMLOCK: ("l", 1024),
    resource.RLIMIT_NOFILE: ("n", 1),
    resource.RLIMIT_STACK: ("s", 1024),
    resource.RLIMIT_CPU: ("t", 1),
    resource.RLIMIT_NPROC: ("u", 1),
    resource.RLIMIT_AS: ("v", 1024),
}

# Unlike `set -e`, the trap spares sourced files and functions. Those that vendors ship, such as
# OpenFOAM's bashrc, expect to outlive a failing command.
_SCRIPT = r"""
IFS= read -r -d '' ranktide_setup <&{commands}
if ! type module &>/dev/null && [[ -r $MODULESHOME/init/bash ]]; then
    source "$MODULESHOME/init/bash"
fi
trap 'ranktide_status=$? ranktide_line=$BASH_COMMAND
if [[ -z ${{BASH_SOURCE[0]-}} ]]; then
    echo "This failed in setup: $ranktide_line" >&2
    exit $ranktide_status
fi' ERR
eval "$ranktide_setup" >&2 {commands}<&- {report}>&-
set +eux
trap - ERR
{{ printf '%s\0' "$PWD" && /usr/bin/env -0 && printf '\0'; }} >&{report} || exit
IFS= read -r -d '' ranktide_program <&{commands} && eval "$ranktide_program"
"""


class SetupShell:
    """Call `surroundings`, then `become`, and wait for `process`."""

    def __init__(
        self, setup: str, cwd: Path, env: Mapping[str, str], stdout: int, stderr: int
    ) -> None:
        commands, self._commands = os.pipe()
        self._report, report = os.pipe()
        commands, report = (renumber(fd, _FIRST_PRIVATE_FD) for fd in (commands, report))
        self._theirs = commands, report
        try:
            self.process = subprocess.Popen(
                ["/bin/bash", "-c", _SCRIPT.format(commands=commands, report=report), "setup"],
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=self._theirs,
            )
        except OSError:
            self.close()
            raise
        finally:
            os.close(commands)
            os.close(report)
        self._send(setup)

    def surroundings(self) -> tuple[Path, dict[str, str]] | None:
        """Wait for the setup lines, and return their folder and environment. None if they exit."""
        data, readable = b"", select.poll()
        readable.register(self._report, select.POLLIN)
        while not data.endswith(b"\0\0"):
            # A process that the lines left in the background may hold the pipe open.
            if readable.poll(100):
                if not (more := os.read(self._report, 1 << 16)):
                    return None
                data += more
            elif self.process.poll() is not None:
                return None
        cwd, *entries = os.fsdecode(data[:-2]).split("\0")
        return Path(cwd), {name: text for name, _, text in (e.partition("=") for e in entries)}

    def limits(self) -> str:
        """Shell lines that repeat what `ulimit` changed, which many sites' srun does not carry."""
        lines = ""
        for kind, (flag, unit) in _LIMITS.items():
            soft, hard = resource.prlimit(self.process.pid, kind)
            if (soft, hard) != resource.getrlimit(kind):
                value = "unlimited" if soft == resource.RLIM_INFINITY else soft // unit
                lines += f"ulimit -S -{flag} {value} || exit\n"
        return lines

    def become(self, argv: Sequence[str], added: Mapping[str, str]) -> None:
        commands, report = self._theirs
        self._send(f"{exports(added)}exec {shlex.join(argv)} {commands}<&- {report}>&-")

    def close(self) -> None:
        os.close(self._commands)
        os.close(self._report)

    def _send(self, text: str) -> None:
        with suppress(BrokenPipeError), open(self._commands, "wb", closefd=False) as pipe:
            pipe.write(os.fsencode(text) + b"\0")


def exports(variables: Mapping[str, str]) -> str:
    return "".join(f"export {name}={shlex.quote(text)}\n" for name, text in variables.items())
