"""Tells the controller how full the buffers of a call's readers are."""

from ..calls import arguments
from ..protocol import stream_messages as sm
from .agent_link import AgentLink

TELL_EVERY_S = 0.5


class BufferReports:
    """For a thread other than the task's, since a slow reader is the one worth hearing of."""

    def __init__(self, channel: AgentLink) -> None:
        self._channel = channel
        self._told: list[sm.Filled] = []
        self._due = 0.0

    def look(self, now: float, ticket: int, rank: int) -> None:
        if now < self._due or (binder := arguments.current) is None:
            return
        try:
            ends = dict(binder.gauges)
        except RuntimeError:  # the task is opening another end
            return
        fills = [
            sm.Filled(ticket, name, rank, *end.gauge())
            for (kind, name), end in ends.items()
            if kind == "reader"
        ]
        for fill in fills:
            if fill not in self._told:
                self._channel.send(fill)
        self._told, self._due = fills, now + TELL_EVERY_S
