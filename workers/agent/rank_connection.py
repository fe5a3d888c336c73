"""An agent's end of the socket to one rank. It never blocks."""

import os
import selectors
import socket
from collections import deque
from collections.abc import Callable

import msgspec

from ..ipc.framing import Unframer
from ..ipc.progress_page import new_page
from .rank_listener import peer_credentials


class RankConnection:
    def __init__(
        self,
        sock: socket.socket,
        selector: selectors.BaseSelector,
        on_frames: Callable[[list[bytearray]], None],
        on_close: Callable[["RankConnection"], None],
    ) -> None:
        self._socket = sock
        self._selector = selector
        self._on_frames = on_frames
        self._on_close = on_close
        self._unframer = Unframer()
        self._unsent: deque[memoryview] = deque()
        self._lifeline: int | None = None
        self.open = True
        self.rank: int | None = None
        self.pid = peer_credentials(sock)[0]
        self.page = new_page()
        selector.register(sock, selectors.EVENT_READ, self._on_ready)

    def admit(self, fds: list[int]) -> None:
        """Pass descriptors, led by a pipe that has the kernel kill the rank if the agent dies."""
        theirs, self._lifeline = os.pipe()
        try:
            socket.send_fds(self._socket, [b"!"], [theirs, self.page, *fds])
        except OSError:
            pass  # the rank has died, which reading will show
        finally:
            os.close(theirs)

    def send(self, data: bytes) -> None:
        self._unsent.append(memoryview(data))
        if len(self._unsent) == 1 and not self._flush():
            both = selectors.EVENT_READ | selectors.EVENT_WRITE
            self._selector.modify(self._socket, both, self._on_ready)

    def close(self) -> None:
        if self.open:
            self.open = False
            self._selector.unregister(self._socket)
            self._socket.close()
            os.close(self.page)
            if self._lifeline is not None:
                os.close(self._lifeline)

    def _flush(self) -> bool:
        unsent = self._unsent
        while unsent:
            try:
                sent = self._socket.send(unsent[0])
            except BlockingIOError:
                return False
            except OSError:
                unsent.clear()  # as above
                break
            if sent == len(unsent[0]):
                unsent.popleft()
            else:
                unsent[0] = unsent[0][sent:]
        return True

    def _on_ready(self, events: int) -> None:
        if not self.open:
            return
        if events & selectors.EVENT_WRITE and self._flush():
            self._selector.modify(self._socket, selectors.EVENT_READ, self._on_ready)
        if not events & selectors.EVENT_READ:
            return
        try:
            data = self._socket.recv(1 << 17)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if not data:
            self.close()
            self._on_close(self)
            return
        frames = self._unframer.feed(data)
        if frames and self.rank is None:
            self.rank = msgspec.msgpack.decode(frames.pop(0), type=int)
        if frames:
            self._on_frames(frames)
