"""Stands where the launcher expects a rank, while the rank is forked from a standby process.

It hands over all that the launcher gave it, passes signals on, and ends as the rank does. If the
rank does not come about, it becomes an ordinary rank itself.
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
from .process_state import MOST_DESCRIPTORS, own_inheritance, stub_marker

PATIENCE_S = 30
"""A standby process that is still importing is ahead of a cold start, unless it is stuck."""
_NOT_PASSED_ON = {
    *(signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGPIPE),
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL),
}


def _hand_over(sock: socket.socket, standby: int, arguments: list[str], lifeline: int) -> int:
    """Give the rank's process id. It touches nothing of the launcher's until it is told to go."""
    directory, start, marker, _ = arguments
    inheritance = own_inheritance(arguments)
    if len(inheritance.descriptors) > MOST_DESCRIPTORS:
        raise ConnectionError
    sock.settimeout(PATIENCE_S)
    secret = RunFolder(Path(directory), int(start)).secret.read_bytes()
    connect_to_agent(sock, stub_marker(marker), secret, standby)
    if not sock.recv(1):
        raise ConnectionError
    with open(memory_file("inheritance"), "wb") as file:
        file.write(msgspec.msgpack.encode(inheritance))
        file.flush()
        socket.send_fds(sock, [b"!"], [file.fileno(), lifeline, *inheritance.descriptors])
    return int(sock.recv(32))


def _mirror(sock: socket.socket, pid: int) -> NoReturn:
    def pass_on(number: int, _: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(pid, number)

    for number in signal.valid_signals() - _NOT_PASSED_ON:
        signal.signal(number, pass_on)
    # A launcher sends it when another stub has died. The interrupted task would be blamed for
    # that, since the agent hears of the death only once the other stub's rank has followed.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sock.settimeout(None)
    code = -int(signal.SIGKILL)
    with suppress(OSError, ValueError):
        sock.sendall(b"!")
        code = int(sock.recv(32).removeprefix(b"ended "))
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # it would replace the rank's own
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
