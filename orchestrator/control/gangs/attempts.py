"""Turns calls into the requests that a gang is sent."""

from ranktide.workers.protocol import messages as p
from ranktide.workers.protocol import stream_messages as sm

from ..calls.call import Blob, Call, Stage
from ..streams.coordinator import StreamCoordinator
from .record import GangRecord
from .restarts import Restarts


def begin_attempts(
    gang: GangRecord, calls: list[Call], streams: StreamCoordinator, restarts: Restarts
) -> tuple[list[p.CallRequest], list[Blob]]:
    """Give the calls to the gang. Returns their requests, and the blobs that those refer to."""
    blobs: dict[Blob, None] = {}
    requests, plan = [], None
    gang_id, definition, shared = gang.id, 0, 0
    for ticket, call in enumerate(calls, gang.next_ticket):
        if call.plan is not plan:
            plan = call.plan
            definition, shared = plan.definition.blobs[0].id, plan.shared.id if plan.shared else 0
            blobs |= dict.fromkeys(filter(None, (*plan.definition.blobs, plan.shared)))
        bindings = None
        if call.results or call.members or plan.reads:
            results = call.results or {}
            blobs |= dict.fromkeys(results.values())
            bindings = sm.Bindings({number: blob.id for number, blob in results.items()}, {}, {})
            if call.members or call.reads:
                streams.on_dispatched(call.number, call.attempt + 1, bindings)
        call.stage, call.gang = Stage.DISPATCHED, gang_id
        call.attempt += 1
        gang.calls[ticket] = call
        requests.append(
            p.CallRequest(
                ticket, call.number, call.attempt, call.seed, call.checkpoint_key or call.key,
                definition, shared, call.payload, plan.timeout_s, plan.stall_timeout_s, bindings,
                call.seeding,
            )
        )  # fmt: skip
        if call.attempt > 1 and (holders := restarts.holders(call, gang)):
            requests[-1].memory_servers = holders
        if plan.demand.most and not gang.plan.command:  # a command saves as one process
            requests[-1].resizable = True
    gang.next_ticket += len(calls)
    if gang.head is None:
        gang.note_head()
    return requests, list(blobs)
