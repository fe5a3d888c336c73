"""The keys that a stream's members may have had when a reader saved under journal format 1.

A member that was still running then left no work by which to find its old key, so it has a new one.
The reader's checkpoint has learnt from it all the same.
"""

from collections.abc import Container, Iterator, Sequence

from ranktide.orchestrator.keys.call_key import FormerKeys

from ..calls.call import Job


def possible_keys(jobs: Sequence[Job], claimed: Container[bytes]) -> Iterator[list[bytes]]:
    """A key for each job: first as they are, then for each way that the options may have been."""
    yield [job.key for job in jobs]
    formers = [(job, job.former) for job in jobs if job.former]
    # Work that other settings made is taken over only once the user has accepted it.
    accepted = any(job.key in former.keys and _alters_results(former) for job, former in formers)
    new = {
        job: former.keys
        for job, former in formers
        if job.key == former.present[0] and (accepted or not _alters_results(former))
    }
    for choice in range(max(map(len, new.values()), default=0)):
        old = {job: keys[min(choice, len(keys) - 1)] for job, keys in new.items()}
        yield [old[job] if job in old and old[job] not in claimed else job.key for job in jobs]


def _alters_results(former: FormerKeys) -> bool:
    return any(addition.alters_results for addition in former.additions.values())
