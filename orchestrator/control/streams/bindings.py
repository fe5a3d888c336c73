"""What the controller and the ends of a running stream tell each other."""

import pickle
import secrets
from collections.abc import Callable

from ranktide.workers.protocol import stream_messages as sm

from ..calls.call import Call
from .held_back import holds_back
from .state import Phase, StreamState


def bind(call: Call, bindings: sm.Bindings) -> list[StreamState]:
    """Fill in the stream ends of a call's next attempt. Give the streams that this changes."""
    changed = list(call.plan.reads)
    for stream in call.plan.reads:
        stream.secret = secrets.token_bytes(32)
        bindings.readers[stream.name] = sm.ReaderBinding(
            pickle.dumps(stream.buffer), stream.secret, stream.member_period, stream.most_bytes
        )
    for member in call.members:
        stream, label, destinations = member.stream, member.label, []
        member.bound_to = 0
        if stream.phase is Phase.FLOWING and member.owed_live:
            member.bound_to = stream.epoch
            addresses = stream.reader_addresses
            destinations.append(sm.Destination(addresses, stream.secret, label, call.attempt + 1))
            stream.roster.add(member)
            changed.append(stream)
        if stream.keep and (keeper := stream.keep.destination(member)):
            destinations.append(keeper)
        bindings.writers[stream.name] = sm.WriterBinding(
            label, destinations, holds_back(member), stream.finite, bool(call.plan.batch)
        )
    return changed


def stream_named(reader: Call, name: str) -> StreamState:
    return next(stream for stream in reader.plan.reads if stream.name == name)


def note_wait(call: Call, message: sm.Waited) -> None:
    for stream in call.plan.reads if message.reading else call.plan.writes:
        if stream.name == message.stream and message.reading:
            stream.starved_seconds += message.seconds
        elif stream.name == message.stream:
            stream.blocked_seconds += message.seconds


def note_difference(writer: Call, message: sm.Differs, notice: Callable[[str], None]) -> None:
    member = next(member for member in writer.members if member.stream.name == message.stream)
    if member.bound_to:
        notice(message.text)
    if keep := member.stream.keep:
        keep.note_difference(member)


def note_listening(stream: StreamState, message: sm.Listening, ranks: int) -> bool:
    """Tell whether writers may now start."""
    if stream.phase is not Phase.WANTED:
        return False
    stream.addresses[message.rank] = message.address
    if len(stream.addresses) < ranks:
        return False
    stream.phase = Phase.FLOWING
    for start, stop in message.complete:
        stream.note_complete(start, stop)
    return True


def news(stream: StreamState) -> sm.StreamSupply | None:
    """What the reader has not heard yet. The dispatcher addresses it."""
    if stream.inquiry and (verdict := next(stream.inquiry)) is not None:
        stream.answer(verdict)
    counts = stream.finished, stream.total, stream.ended
    supply = (*counts, stream.roster.token(), list(stream.verdicts))
    if supply == stream.last_supply:
        return None
    stream.last_supply = supply
    return sm.StreamSupply(0, 0, stream.name, *supply)
