"""How a runtime opens the two ends of a stream around a task."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING

from .atomic.holder import Holder
from .batching.batcher import Batcher
from .batching.distributor import BatchDistributor
from .batching.reader_group import ReaderGroup
from .buffers import Buffer
from .checks.finite_option import Finite
from .protocol import wire
from .protocol.host import EndpointHost, StreamProgress, TimedHost
from .protocol.labels import name_of
from .protocol.routes import Route
from .reader import Reader
from .receiving.sample_buffer import SampleBuffer
from .receiving.server import Receiver
from .sending.fan_out import FanOut
from .sending.sinks import Sink
from .sending.writer_ranks import WriterRanks
from .sending.writer_state import WriterState
from .writer import Writer

if TYPE_CHECKING:
    from mpi4py import MPI


@contextmanager
def reading(
    name: str,
    buffer: Buffer,
    *,
    secret: bytes,
    bind: str,
    comm: MPI.Comm | None,
    supply: Callable[[], StreamProgress],
    host: EndpointHost,
    member_period: int = 0,
    most_bytes: int | None = None,
) -> Iterator[tuple[Reader, bytes]]:
    """Listen on the IP address `bind`, and give this rank's reader and its address for writers.

    Entering and a normal exit are collective over `comm`. A rank that leaves by an exception
    tells nobody, so the caller must end the other ranks.
    """
    _check_secret(secret)
    team = ReaderGroup(comm)
    store = SampleBuffer(buffer, team.rank, most_bytes, member_period)
    with closing(Receiver(store, secret, bind)) as receiver:
        dealer = BatchDistributor(store, receiver.wait, team, supply, host)
        yield Reader(batcher := Batcher(name, buffer, dealer)), receiver.address.encode()
        if team.size > 1:
            # Writers need every rank to answer, for as long as any rank is still reading.
            receiver.stop_granting()
            # The controller may be holding them back until it has heard from this rank too.
            batcher.settle()
            # This is no wait on the stream: were a rank to hang, the task must still time out.
            team.leave()


@contextmanager
def writing_to(
    label: str,
    routes: Sequence[Route],
    crew: WriterRanks,
    host: EndpointHost,
    *,
    finite: Finite = False,
    holder: Holder | None = None,
) -> Iterator[tuple[Writer, Callable[[], None]]]:
    """Give a writer to all the `routes`, which is atomic if it has a `holder`.

    Nothing connects until the first sample. A normal exit is collective, and returns once the
    readers have every sample. A rank that leaves by an exception tells nobody, so the caller must
    end the other ranks.

    The function that comes with the writer says that this rank has put its last. Call it before any
    other wait for the ranks, or one that has put a sample too many would never join that wait.
    """
    for route in routes:
        _check_secret(route.secret)
    timed = TimedHost(host)
    with ExitStack() as stack:
        dispatch = stack.enter_context(closing(FanOut(label, routes, crew.rank, crew.size, timed)))
        spool = holder.add_spool(label, dispatch, timed) if holder and routes else None
        sink = spool or dispatch if routes else Sink()
        state = WriterState(
            sink, rank=crew.rank, size=crew.size, finite=finite, host=timed, bind=crew.address
        )
        ended = f"{label} has ended, and its writer takes no more samples."
        stack.callback(state.refuse, ended)

        def stop_putting() -> None:
            if state.refusal != ended:
                state.check_open()
                state.refuse(ended)
                if crew.size > 1 and not spool:
                    dispatch.finish(last=False)

        yield Writer(state), stop_putting
        stop_putting()
        if holder and spool and not holder.release():
            return
        short, differences = zip(*crew.allgather((crew.cut_short(), timed.difference)), strict=True)
        if crew.rank == 0:
            # What another rank told its own host could arrive after this rank's result.
            if not timed.difference and any(differences):
                timed.differs(next(filter(None, differences)))
            dispatch.finish(last=not any(short))


@contextmanager
def writing(
    name: str,
    addresses: Sequence[bytes],
    *,
    member: int,
    attempt: int,
    secret: bytes,
    host: EndpointHost,
    finite: Finite = True,
) -> Iterator[Writer]:
    """`writing_to` for one reader, whose ranks are at `addresses`.

    `attempt` counts from 1, and rises with each start of the member.
    """
    route = Route(addresses, secret, member, attempt)
    label = label_of(name, member, attempt)
    with writing_to(label, [route], WriterRanks(), host, finite=finite) as (out, _):
        yield out


def label_of(name: str, member: int, attempt: int) -> str:
    return f"{name_of(member)} of stream {name!r} (attempt {attempt})"


def _check_secret(secret: bytes) -> None:
    if len(secret) != wire.SECRET_BYTES:
        raise ValueError(f"A stream's secret is {wire.SECRET_BYTES} bytes, not {len(secret)}.")
