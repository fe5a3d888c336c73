"""Turns jobs into the calls that a gang is sent."""

from ranktide.workers.protocol import messages as p
from ranktide.workers.protocol import stream_messages as sm

from ..calls.call import Blob, Job, Stage
from ..streams.coordinator import Streaming
from .record import GangRecord
from .restarts import Restarts


def begin_attempts(
    gang: GangRecord, jobs: list[Job], streams: Streaming, restarts: Restarts
) -> tuple[list[p.Call], list[Blob]]:
    """Give the jobs to the gang. Returns their calls, and the blobs that those refer to."""
    blobs: dict[Blob, None] = {}
    calls, plan = [], None
    definition = shared = 0
    for ticket, job in enumerate(jobs, gang.next_ticket):
        if job.plan is not plan:
            plan = job.plan
            definition, shared = (
                plan.definition.blobs[0].id,
                plan.shared.id if plan.shared else 0,
            )
            blobs |= dict.fromkeys(filter(None, (*plan.definition.blobs, plan.shared)))
        bindings = None
        if job.results or job.members or plan.reads:
            results = job.results or {}
            blobs |= dict.fromkeys(results.values())
            bindings = sm.Bindings({number: blob.id for number, blob in results.items()}, {}, {})
            streams.bind(job, bindings)
        job.stage, job.gang = Stage.DISPATCHED, gang
        job.attempt += 1
        gang.calls[ticket] = job
        calls.append(
            p.Call(
                ticket, job.number, job.attempt, job.seed, job.checkpoint_key or job.key,
                definition, shared, job.payload, plan.timeout_s, plan.stall_timeout_s, bindings,
                job.seeding,
            )
        )  # fmt: skip
        if job.attempt > 1 and (holders := restarts.holders(job, gang)):
            calls[-1].holders = holders
        if plan.demand.most and not gang.plan.command:  # a command saves as one process
            calls[-1].resizable = True
    gang.next_ticket += len(jobs)
    if gang.head is None:
        gang.note_head()
    return calls, list(blobs)
