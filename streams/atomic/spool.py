"""The sink of a writer whose samples are held back."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ..errors import StreamError
from ..protocol.block_layout import BlockLayout
from ..protocol.checkpoint_parts import HOLDING_WRITER_FORMAT, Part, Parts, byte_array
from ..protocol.host import TimedHost
from ..samples import Array, octets
from ..schema import Schema
from ..sending.fan_out import FanOut
from ..sending.sinks import Sink
from .file import MEMORY_BYTES, SampleFile
from .frames import Frame, Outline, frame_head
from .saved import Held, Stretch, stretches_of, verify, whole_samples

_FRAME_BYTES = MEMORY_BYTES // 2


@dataclass
class PutOrder:
    """Shared by a member's spools, so that they can be sent in the order of putting."""

    place: int = 0
    latest: "Spool | None" = None


class Spool(Sink):
    """A member's samples are those that were sent, those restored, and this attempt's own.

    Some were sent only if it has gone on from a checkpoint of a stream that was not atomic.
    """

    def __init__(
        self,
        label: str,
        dispatch: FanOut,
        host: TimedHost,
        order: PutOrder,
        rank: int,
        scratch: Path,
        saved: Path,
        on_blocks: Callable[[], None],
    ) -> None:
        self.dispatch = dispatch
        self.sent = self.restored = self.count = 0
        self._on_blocks = on_blocks
        self._label, self._host, self._order, self._rank = label, host, order, rank
        self._saved = saved
        self._file = SampleFile(label, scratch, saved)
        self._earlier: list[Stretch] = []
        self._verified: dict[Stretch, Schema] = {}
        self._layouts: dict[int, BlockLayout] = {}
        self._new_layout: BlockLayout | None = None
        self._place = 0
        # Small samples gather here, and are written as one frame.
        self._pending, self._pending_count = bytearray(), 0

    @property
    def split_fields(self) -> str:
        return self._layout.split_fields if self._layouts else "its fields"

    def begin(self, layout: BlockLayout) -> None:
        for stretch in self._earlier[:1]:
            if difference := self._verified[stretch].difference(layout.schema, "the checkpoint"):
                raise StreamError(difference)
        self._write_pending()
        self._layouts[self.count] = self._layout = self._new_layout = layout

    def append(self, sample: Mapping[str, Array]) -> None:
        if self._order.latest is not self:
            self._take_place()
        layout = self._layout
        if layout.payload_bytes >= _FRAME_BYTES:
            self._write(1, *(octets(sample[piece.name]) for piece in layout.pieces))
        else:
            for piece in layout.pieces:
                self._pending += octets(sample[piece.name])
            self._pending_count += 1
            if len(self._pending) >= _FRAME_BYTES:
                self._write_pending()
        self.count += 1
        if layout.boxes:
            self._on_blocks()

    def extend(self, samples: Mapping[str, Array], count: int) -> None:
        if self._order.latest is not self:
            self._take_place()
        self._write_pending()
        step = max(1, _FRAME_BYTES // max(1, self._layout.payload_bytes))
        for start in range(0, count, step):
            frame = Frame.empty(self._place, self._layout, min(step, count - start))
            for name, column in frame.columns().items():
                column[...] = samples[name][start : start + step]
            self._write(len(frame.payloads), octets(frame.payloads))
        self.count += count
        if self._layout.boxes:
            self._on_blocks()

    def position(self) -> Part:
        self._write_pending()
        held = Held(self._order.place, self._file.save(), self._earlier)
        return {
            "format": HOLDING_WRITER_FORMAT,
            "held": byte_array(msgspec.json.encode(held)),
            "sent": {"index": self.sent, **self.dispatch.position()},
        }

    def obstacle(self, parts: Parts) -> str | None:
        sent, entries = _split(parts)
        if self._rank == 0 and entries:
            try:
                with self._host.waiting():
                    for stretch in stretches_of(entries):
                        if stretch not in self._verified:
                            self._verified[stretch] = verify(self._saved, stretch)
            except StreamError as error:
                return f"{self._label} cannot use the samples that it held back: {error}"
        return self.dispatch.obstacle(sent) if sent[0]["index"] else None

    def resume(self, parts: Parts) -> None:
        sent, entries = _split(parts)
        self.sent = int(sent[0]["index"])
        self.restored = int(parts[0]["index"]) - self.sent
        if self.sent:
            self.dispatch.resume(sent)
        if entries:
            self._order.place = max(self._order.place, entries[0].place)
            self._earlier = stretches_of(entries) if self._rank == 0 else []

    def step_aside(self) -> None:
        return None

    def outline(self) -> Outline:
        """Of this attempt's own samples, once there will be no more."""
        self._write_pending()
        self._file.flush()
        return Outline(self.count, self._layouts)

    def restored_frames(self) -> Iterator[Frame]:
        for stretch in self._earlier:
            yield from whole_samples(self._saved, stretch)

    def own_frames(self) -> Iterator[Frame]:
        return self._file.frames()

    def close(self) -> None:
        self._file.close()

    def _take_place(self) -> None:
        self._write_pending()
        self._order.latest = self
        self._place = self._order.place = self._order.place + 1

    def _write_pending(self) -> None:
        if self._pending_count:
            count, pending = self._pending_count, self._pending
            self._pending, self._pending_count = bytearray(), 0
            self._write(count, pending)

    def _write(self, count: int, *payload: bytearray | memoryview) -> None:
        self._file.write(frame_head(self._place, count, self._new_layout), *payload)
        self._new_layout = None


def _split(parts: Parts) -> tuple[Parts, list[Held]]:
    """The parts that stand for the samples that were sent, and the entries for the others."""
    if parts[0]["format"] != HOLDING_WRITER_FORMAT:
        return parts, []
    entries = [msgspec.json.decode(part["held"].tobytes(), type=Held) for part in parts]
    return [part["sent"] for part in parts], entries
