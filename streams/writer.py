"""The end of a stream that a member of an ensemble writes to."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import numpy as np

from .blocks import Block, Box
from .checks.finite import QuickTest, first_bad_value, quick_test, refusal_of
from .checks.finite_option import Finite, fields_to_check, parse_finite
from .checks.values import as_array
from .errors import StreamError
from .protocol.block_layout import BlockLayout, check_together
from .protocol.checkpoint_parts import HOLDING_WRITER_FORMAT, WRITER_FORMAT, Part, Parts, foreign
from .protocol.routes import Turn
from .samples import Array, Batch
from .schema import Field, Schema
from .sending.relay import relaying
from .sending.sinks import Collector, Sink
from .sending.timed_host import TimedHost

_UNUSUAL = None, None, None


class Writer:
    """Puts one member's samples on a stream. A task gets one in place of `stream.writer`.

    Values are arrays, tensors or numbers, and the caller may reuse them on return. The first
    sample fixes names, shapes and dtypes. A value that would lose a mask, a unit or the names of
    its axes is refused. A call blocks while the reader's buffer is full.

    Either rank 0 alone puts whole samples, or every rank puts each sample with its own `Block`s.
    The call is then collective, and the other fields are taken from rank 0.
    """

    def __init__(
        self,
        sink: Sink,
        *,
        rank: int = 0,
        size: int = 1,
        finite: Finite = False,
        host: TimedHost | None = None,
        bind: str = "127.0.0.1",
    ) -> None:
        self._sink = sink
        self._rank, self._size, self._finite = rank, size, finite
        self._host, self._bind = host or TimedHost(), bind
        self._index = self._turn = 0
        self._width = 0  # the items of its task's batch, if it has one
        self._schema: Schema | None = None
        # The layout that the sink was last given in this turn.
        self._layout: BlockLayout | None = None
        # The dtypes, shapes and tests of values that `put` lets through with no further check.
        self._usual: dict[str, tuple[Any, Any, QuickTest | None]] = {}
        self._refusal: str | None = None
        self._lock = threading.Lock()

    @staticmethod
    def collect(*, finite: bool | Iterable[str] = True) -> "CollectingWriter":
        """A writer that keeps its samples in the list `.samples`, for calling a task directly.

        `finite` is as for `run.stream`.
        """
        return CollectingWriter(parse_finite(finite))

    @property
    def blocked_seconds(self) -> float:
        """How long this rank has waited for the reader so far."""
        return self._host.blocked.seconds

    def put(self, /, **fields: Any) -> None:
        """Put one sample."""
        if self._width:
            raise StreamError(
                "A task with batch= cannot put one sample, which would belong to none of its "
                f"items. Use put_many with a row for each of the {self._width:,}."
            )
        try:
            usual = self._usual
            alike = 0
            for name, value in fields.items():
                if type(value) is not np.ndarray:
                    if isinstance(value, Block):
                        break
                    value = fields[name] = as_array(name, value)
                dtype, shape, test = usual.get(name, _UNUSUAL)
                if value.shape == shape and value.dtype == dtype and (not test or test(value)):
                    alike += 1
            with self._lock:
                if not (0 < alike == len(usual) == len(fields) and usual is self._usual):
                    self._check_open()
                    fields = self._admit(fields, self._arrays(fields), leading_axes=0)
                self._sink.append(fields)
                self._index += 1
        except Exception as error:
            self._note_missed(fields, error)
            raise

    def put_many(self, /, **fields: Any) -> None:
        """Put one sample for each row of the fields. A `Block`'s offset and shape omit the rows."""
        try:
            self._put_rows(fields)
        except Exception as error:
            self._note_missed(fields, error)
            raise

    def checkpoint_part(self) -> Part:
        """This rank's share of a checkpoint. It first sends what has been put, or stores it."""
        with self._lock:
            self._check_open()
            return {"format": WRITER_FORMAT, "index": self._index, **self._sink.position()}

    def accepts_parts(self, parts: Parts) -> str | None:
        """Why the checkpoint that has these parts is outdated, if it is. Only rank 0 can tell.

        If samples were sent before it, this waits until the reader has restored or begun to read.
        """
        with self._lock:
            if self._schema is not None or self._turn:
                raise StreamError(
                    "A writer cannot be restored once it has put a sample; restore before the "
                    "first put."
                )
            if reason := foreign(parts, WRITER_FORMAT, HOLDING_WRITER_FORMAT):
                return reason
            return self._sink.obstacle(parts) if parts and parts[0]["index"] else None

    def restore_parts(self, parts: Parts) -> None:
        """Go on from the parts of the ranks that saved, in order of rank, if there are any."""
        if reason := self.accepts_parts(parts):
            raise StreamError(
                f"Cannot restore this checkpoint: {reason}. Start from the beginning."
            )
        if parts and parts[0]["index"]:
            with self._lock:
                self._sink.resume(parts)
                self._index = int(parts[0]["index"])

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Writer works only inside its task; pass stream.writer to other tasks.")

    def _put_rows(self, fields: Mapping[str, Any]) -> None:
        arrays = self._arrays(fields)
        rows = {name: len(array) if array.ndim else "none" for name, array in arrays.items()}
        count = next(iter(rows.values()), "none")
        if isinstance(count, str) or any(other != count for other in rows.values()):
            found = ", ".join(f"{name!r} has {size}" for name, size in rows.items())
            raise StreamError(
                f"put_many needs named fields with the same number of rows, one for each sample, "
                f"but {found or 'got no fields'}."
            )
        if self._width and count != self._width:
            raise StreamError(
                f"put_many got {count:,} row(s), but this batch has {self._width:,} item(s). In a "
                "task with batch=, each call gives one sample of every item, in their order; call "
                "it again for their next samples."
            )
        if count:
            with self._lock:
                self._check_open()
                self._sink.extend(self._admit(fields, arrays, leading_axes=1), count)
                self._index += count

    def _note_missed(self, fields: Mapping[str, Any], error: Exception) -> None:
        """Were this rank to go on, its next blocks would join the others' of the missed sample."""
        splits = self._size > 1 and any(isinstance(value, Block) for value in fields.values())
        if splits and not self._refusal:
            self._refuse(
                f"Rank {self._rank} failed to put its blocks of sample {self._index}, so it is out "
                f"of step with the other ranks and can put no more. {error}"
            )

    def _take_batch(self, width: int) -> None:
        """From now on, each `put_many` must have a row for each of that many members."""
        self._width = width

    @contextmanager
    def _lend(self) -> Iterator[Turn]:
        """Let a program write the next samples. Tell the turn how it went before leaving."""
        with self._lock:
            self._check_open()
            # A batch takes no program's samples, and the relay stops them short of the reader.
            direct = None if self._width else self._sink.step_aside()
            self._refuse("A program is writing to this stream; wait until it has ended.")
            self._layout = None
            self._turn += 2
        routes, seed = direct or ([], 0)
        turn = Turn(routes, self._turn - 1, self._index, seed, self._finite, self._host.waiting)
        try:
            with ExitStack() as stack:
                if direct is None:
                    relay = relaying(self._bind, self._schema, self._take_relayed)
                    turn.routes = [stack.enter_context(relay)]
                try:
                    yield turn
                except BaseException as error:
                    if turn.next_index is None:
                        turn.spoil(turn.failure or f"A program was cut off by {error!r}.")
                    # The relay's own failure must not be lost behind this one.
                    stack.close()
                    raise
        except StreamError as error:
            turn.spoil(str(error))
            raise
        finally:
            with self._lock:
                self._refusal = turn.failure
                if direct is not None:
                    self._index = self._index if turn.next_index is None else turn.next_index
                    self._sink.step_in(turn, self._index)

    def _take_relayed(self, batch: Batch) -> None:
        if self._width:
            raise StreamError(
                "A program cannot write to the stream of a task with batch=. Read its output in "
                "the task and use put_many, or leave out batch=."
            )
        with self._lock:
            count = len(batch.index)
            self._sink.extend(self._admit(batch, dict(batch), leading_axes=1), count)
            self._index += count
            self._usual = {}

    def _activity(self) -> int:
        """A number that changes with each put. Any thread may ask."""
        return self._index

    def _refuse(self, reason: str) -> None:
        self._refusal, self._usual = reason, {}

    def _check_open(self) -> None:
        if self._refusal:
            raise StreamError(self._refusal)

    def _arrays(self, fields: Mapping[str, Any]) -> dict[str, Array]:
        """The values that this rank sends."""
        arrays = {
            name: as_array(name, value.value if isinstance(value, Block) else value)
            for name, value in fields.items()
            if self._rank == 0 or isinstance(value, Block)
        }
        if self._rank and not arrays:
            raise StreamError(
                f"Only rank 0 of a member puts whole samples, and this is rank {self._rank}. Put "
                "from rank 0 alone, or on every rank with Block(part, offset=..., shape=...)."
            )
        return arrays

    def _admit(
        self, fields: Mapping[str, Any], arrays: dict[str, Array], leading_axes: int
    ) -> dict[str, Array]:
        layout = _layout_of(fields, arrays, leading_axes)
        schema, last = layout.schema, self._layout
        if self._size == 1 and layout.boxes:
            check_together({0: layout})
            layout = BlockLayout(schema)
        if self._schema and (odd := self._schema.difference(schema, "this writer's first sample")):
            raise StreamError(odd)
        if last and (changed := last.boxes.keys() ^ layout.boxes.keys()):
            raise StreamError(
                f"Field {min(changed)!r} is a Block in some samples and whole in others; keep to "
                "the form that it had in the first."
            )
        checked = fields_to_check(self._finite, arrays, whole=self._rank == 0)
        if bad := first_bad_value(arrays, checked):
            box = layout.boxes.get(bad.field)
            raise refusal_of(bad, box, self._index, leading_axes, self._width)
        if last is None or last.boxes != layout.boxes:
            self._sink.begin(layout)
            self._layout, self._schema = layout, self._schema or schema
        if not (self._usual or layout.boxes):
            self._usual = {
                name: (field.dtype, field.shape, quick_test(field) if name in checked else None)
                for name, field in schema.fields.items()
            }
        return arrays


class CollectingWriter(Writer):
    """Checks samples as a stream would, and keeps them in `samples`."""

    def __init__(self, finite: Finite = True) -> None:
        self._collector = Collector()
        super().__init__(self._collector, finite=finite)
        self.samples = self._collector.samples

    def _take_batch(self, width: int) -> None:
        super()._take_batch(width)
        self._collector.take_batch(width or 1)


def _layout_of(
    fields: Mapping[str, Any], arrays: Mapping[str, Array], leading_axes: int
) -> BlockLayout:
    described, boxes = [], {}
    for name, array in arrays.items():
        shape = array.shape[leading_axes:]
        if isinstance(block := fields[name], Block):
            boxes[name], shape = Box(block.offset, shape), block.shape
        described.append(Field(name, array.dtype, shape))
    return BlockLayout(Schema(described), boxes)
