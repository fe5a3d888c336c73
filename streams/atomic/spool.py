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
from .files import (
    MEMORY_BYTES,
    AttemptFiles,
    SampleFile,
    SavedSpool,
    attempts_of,
    verify,
    whole_samples,
)
from .frames import SpoolFrame, SpoolOutline, frame_head

_FRAME_BYTES = MEMORY_BYTES // 2


@dataclass
class PutOrder:
    """Shared by a member's spools, so that they can be sent in the order of putting."""

    place: int = 0
    latest: "Spool | None" = None


class Spool(Sink):
    """Holds samples back. A member's samples are those sent, those restored, and then its own.

    Some were sent only if the member has gone on from a checkpoint of a stream that was not atomic.
    """

    def __init__(
        self,
        label: str,
        fan_out: FanOut,
        host: TimedHost,
        order: PutOrder,
        rank: int,
        scratch: Path,
        saved: Path,
        on_blocks: Callable[[], None],
    ) -> None:
        self.fan_out = fan_out
        self.sent = self.restored = self.count = 0
        self._on_blocks = on_blocks
        self._label, self._host, self._order, self._rank = label, host, order, rank
        self._saved = saved
        self._file = SampleFile(label, scratch, saved)
        self._earlier: list[AttemptFiles] = []
        self._verified: dict[AttemptFiles, Schema] = {}
        self._layouts: dict[int, BlockLayout] = {}
        self._new_layout: BlockLayout | None = None
        self._place = 0
        # Small samples gather here, and are written as one frame.
        self._pending, self._pending_count = bytearray(), 0

    @property
    def split_fields(self) -> str:
        return self._layout.split_fields if self._layouts else "its fields"

    def begin(self, layout: BlockLayout) -> None:
        for files in self._earlier[:1]:
            if difference := self._verified[files].difference(layout.schema, "the checkpoint"):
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
            frame = SpoolFrame.empty(self._place, self._layout, min(step, count - start))
            for name, column in frame.columns().items():
                column[...] = samples[name][start : start + step]
            self._write(len(frame.payloads), octets(frame.payloads))
        self.count += count
        if self._layout.boxes:
            self._on_blocks()

    def position(self) -> Part:
        self._write_pending()
        entry = SavedSpool(self._order.place, self._file.save(), self._earlier)
        return {
            "format": HOLDING_WRITER_FORMAT,
            "held": byte_array(msgspec.json.encode(entry)),
            "sent": {"index": self.sent, **self.fan_out.position()},
        }

    def why_not_resumable(self, parts: Parts) -> str | None:
        sent, entries = _split(parts)
        if self._rank == 0 and entries:
            try:
                with self._host.waiting():
                    for files in attempts_of(entries):
                        if files not in self._verified:
                            self._verified[files] = verify(self._saved, files)
            except StreamError as error:
                return f"{self._label} cannot use the samples that it held back: {error}"
        return self.fan_out.why_not_resumable(sent) if sent[0]["index"] else None

    def resume(self, parts: Parts) -> None:
        sent, entries = _split(parts)
        self.sent = int(sent[0]["index"])
        self.restored = int(parts[0]["index"]) - self.sent
        if self.sent:
            self.fan_out.resume(sent)
        if entries:
            self._order.place = max(self._order.place, entries[0].place)
            self._earlier = attempts_of(entries) if self._rank == 0 else []

    def lend_routes(self) -> None:
        return None

    def outline(self) -> SpoolOutline:
        """The outline of this attempt's own samples. Call it once there will be no more."""
        self._write_pending()
        self._file.flush()
        return SpoolOutline(self.count, self._layouts)

    def restored_frames(self) -> Iterator[SpoolFrame]:
        for files in self._earlier:
            yield from whole_samples(self._saved, files)

    def own_frames(self) -> Iterator[SpoolFrame]:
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


def _split(parts: Parts) -> tuple[Parts, list[SavedSpool]]:
    """The parts that stand for the samples that were sent, and the entries for the others."""
    if parts[0]["format"] != HOLDING_WRITER_FORMAT:
        return parts, []
    entries = [msgspec.json.decode(part["held"].tobytes(), type=SavedSpool) for part in parts]
    return [part["sent"] for part in parts], entries
