"""The controller's tables. Only its own thread may read or change them."""

from typing import NamedTuple

from .calls.table import CallTable
from .gangs.call_queue import CallQueue
from .stream_driver import StreamDriver
from .streams.coordinator import StreamCoordinator


class ControlState(NamedTuple):
    """Each part knows only those before it."""

    streams: StreamCoordinator
    queue: CallQueue
    calls: CallTable
    stream_driver: StreamDriver
