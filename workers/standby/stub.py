"""The process that the launcher starts in place of a rank that is forked from a standby process.

The stub sends the rank all that the launcher gave it, forwards signals, and exits as the rank does.
If the fork fails, the stub becomes an ordinary rank itself.
"""

import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec

from ranktide.common.run_folder import RunFolder

from ..ipc.memfd import memory_file
from ..ipc.rank_socket import connect_to_agent
from .process_state import MOST_DESCRIPTORS, capture_state, stub_marker

FORK_LIMIT_S = 30
"""A standby process that is still importing is ahead of a cold start, unless it is stuck."""
_NOT_FORWARDED = {
    *(signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGPIPE),
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL),
}


def _hand_over(sock: socket.socket, standby: int, arguments: list[str], lifeline: int) -> int:
    """Have a rank forked, and return its process id. The rank waits for `_mirror` to start it."""
    directory, start, marker, _ = arguments
    state = capture_state(arguments)
    if len(state.descriptors) > MOST_DESCRIPTORS:
        raise ConnectionError
    sock.settimeout(FORK_LIMIT_S)
    secret = RunFolder(Path(directory), int(start)).secret.read_bytes()
    connect_to_agent(sock, stub_marker(marker), secret, standby)
    if not sock.recv(1):
        raise ConnectionError
    with open(memory_file("process-state"), "wb") as file:
        file.write(msgspec.msgpack.encode(state))
        file.flush()
        socket.send_fds(sock, [b"!"], [file.fileno(), lifeline, *state.descriptors])
    return int(sock.recv(32))


def _mirror(sock: socket.socket, pid: int) -> NoReturn:
    """Start the rank, forward signals to it, and exit with its status."""

    def forward(number: int, _: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(pid, number)

    for number in signal.valid_signals() - _NOT_FORWARDED:
        signal.signal(number, forward)
    # A launcher sends SIGINT when another stub has died. The interrupted task would get the
    # blame, since the agent hears of the death only once the other stub's rank has followed.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sock.settimeout(None)
    code = -int(signal.SIGKILL)
    with suppress(OSError, ValueError):
        sock.sendall(b"!")
        code = int(sock.recv(32).removeprefix(b"ended "))
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the rank's core file
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code % 256)


def main() -> None:
    standby, *arguments = sys.argv[1:]
    # The kernel kills the rank when our end closes.
    lifeline, _ = os.pipe()
    with socket.socket(socket.AF_UNIX) as sock:
        try:
            pid = _hand_over(sock, int(standby), arguments, lifeline)
        except (OSError, ValueError):
            os.execv(
                sys.executable,
                [sys.executable, "-P", "-m", "ranktide.workers.rank.main", *arguments],
            )
        _mirror(sock, pid)


if __name__ == "__main__":
    main()
