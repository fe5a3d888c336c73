"""Read a generation from what the nodes still hold in memory, whatever the old rank numbers."""

import mmap
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec
import numpy as np

from ..errors import Unreadable
from ..ranks.group import CheckpointGroup
from ..restore.resharding import READ_BYTES, SKIP_BYTES, Read
from ..state.arrays import Bytes
from ..state.description import Description, Generation, digest, unseal
from . import erasure
from .housekeeping import is_private
from .remote import RemoteNodes
from .slots import Manifest, Slot, file_name
from .stripes import STRIPE_BYTES, Chunk, Stripe, lay_out

_WHAT = "restore()"
Span = tuple[int, int, Bytes]
"""A saved rank, a position in its image, and the buffer to fill from there."""


def take_stock(
    team: CheckpointGroup, folder: Path, run: str, neighbours: list[int], elsewhere: RemoteNodes
) -> list[Manifest]:
    """Every generation of which some node has a sound manifest. Collective."""
    found: dict[Generation, Manifest] = {}
    sealed = elsewhere.manifests()
    if team.rank == neighbours[0] and is_private(folder.parent):
        for path in folder.glob("*.manifest"):
            with suppress(OSError):
                sealed.append(path.read_bytes())
    for data in sealed:
        with suppress(Unreadable):
            manifest = unseal(data, Manifest)
            if manifest.run == run:
                found[manifest.generation] = manifest
    senders: dict[Generation, int] = {}
    for rank, generations in enumerate(team.allgather(list(found), _WHAT)):
        for generation in generations:
            senders.setdefault(generation, rank)
    offered = [found[g] for g, sender in senders.items() if sender == team.rank]
    return [manifest for part in team.allgather(offered, _WHAT) for manifest in part]


class MemorySource:
    place = "memory"

    def __init__(
        self,
        team: CheckpointGroup,
        folder: Path,
        manifest: Manifest,
        neighbours: list[int],
        elsewhere: RemoteNodes,
    ) -> None:
        self.generation = manifest.generation
        self.rebuilt_bytes = 0
        self._team, self._folder, self._manifest = team, folder, manifest
        self._neighbours, self._elsewhere = neighbours, elsewhere
        self._borrowed: dict[Chunk, Bytes] = {}
        self._files: dict[tuple[int, str], Bytes] = {}
        self._servers: dict[Chunk, int] = {}
        self._from_elsewhere: set[Chunk] = set()
        self._chunks: list[list[tuple[int, int, Stripe]]] = [[] for _ in manifest.sizes]

    def descriptions(self) -> list[Description]:
        self._survey()
        spans = [
            (rank, position, np.empty(length, np.uint8))
            for rank, (position, length) in enumerate(self._manifest.descriptions)
        ]
        self._fetch(spans)
        return [msgspec.json.decode(text.data, type=Description) for _, _, text in spans]

    def check(self, reads: list[Read]) -> None:
        """The survey has hashed every chunk."""

    def read(self, reads: list[Read]) -> None:
        batches = _batches(reads)
        while True:
            batch = next(batches, [])
            if not self._team.any([bool(batch)], _WHAT)[0]:
                return
            spans = [(rank, low, np.empty(high - low, np.uint8)) for rank, low, high, _ in batch]
            self._fetch(spans)
            for (_, low, data), (*_, served) in zip(spans, batch, strict=True):
                for read in served:
                    start = read.piece.position + read.offset - low
                    read.deliver(data[start : start + read.length])

    def spread_manifest(self) -> None:
        """A crash during the commit may have left it on one node only. Collective."""
        if self._team.rank == self._neighbours[0] and is_private(self._folder.parent):
            slot = Slot(self._folder, self.generation.attempt, self._team.rank, self._manifest.slot)
            with suppress(OSError):  # a node that holds nothing has no folder
                slot.seal(self._manifest)
        self._team.barrier(_WHAT)

    def set_aside(self) -> None:
        slot = f"{self.generation.attempt}-*-{self._manifest.slot}.*"
        self._borrowed.clear()
        self._elsewhere.remove(lambda name: fnmatchcase(name, slot))
        if self._team.rank == self._neighbours[0]:
            for path in self._folder.glob(slot):
                path.unlink(missing_ok=True)

    def _survey(self) -> None:
        """Find who can serve each chunk. One with a bad hash counts as lost."""
        manifest, sound = self._manifest, []
        expected: dict[Chunk, int] = {}
        hashes = [iter(of_rank) for of_rank in manifest.hashes]
        shape = manifest.sizes, manifest.parity, manifest.chunk_bytes
        stripes = [stripe for group in manifest.groups for stripe in lay_out(group, *shape)]
        for stripe in stripes:
            for index, chunk in enumerate(stripe.chunks):
                expected[chunk] = next(hashes[chunk.rank])
                if chunk.file == "data":
                    self._chunks[chunk.rank].append((chunk.position, index, stripe))
                if self._neighbours[chunk.rank % len(self._neighbours)] == self._team.rank:
                    data = self._bytes(chunk, 0, stripe.length)
                    if len(data) == stripe.length and digest(data) == expected[chunk]:
                        sound.append(chunk)
        for rank, chunks in enumerate(self._team.allgather(sound, _WHAT)):
            self._servers.update(dict.fromkeys(chunks, rank))
        self._borrow([(stripe, stripe.data) for stripe in stripes], expected)
        broken = [s for s in stripes if any(chunk not in self._servers for chunk in s.data)]
        self._borrow([(stripe, stripe.parity) for stripe in broken], expected)
        for of_rank in self._chunks:
            of_rank.sort()
        hosts: set[str] = set()
        for stripe in stripes:
            lost = [chunk for chunk in stripe.chunks if chunk not in self._servers]
            self.rebuilt_bytes += stripe.length * sum(chunk.file == "data" for chunk in lost)
            if len(lost) > len(stripe.parity):
                hosts.update(manifest.hosts[chunk.rank] for chunk in lost)
        if hosts:
            self._borrowed.clear()
            raise Unreadable(
                f"what {', '.join(sorted(hosts))} held is missing or damaged, which is more than "
                f"parity {manifest.parity} can rebuild"
            )

    def _borrow(
        self, wanted: list[tuple[Stripe, tuple[Chunk, ...]]], expected: dict[Chunk, int]
    ) -> None:
        """Share out the chunks that only holders have, and copy them. Collective.

        The copy is what is hashed and later read, so a holder cannot fail a restore half-way.
        """
        team = self._team
        lengths = {
            chunk: stripe.length
            for stripe, chunks in wanted
            for chunk in chunks
            if chunk not in self._servers and self._file_of(chunk) in self._elsewhere
        }
        if not lengths:
            return
        own = {
            c: np.zeros(n, np.uint8) for c, n in lengths.items() if c.rank % team.size == team.rank
        }
        self._elsewhere.read([(self._file_of(c), c.position, data) for c, data in own.items()])
        sound = {chunk: data for chunk, data in own.items() if digest(data) == expected[chunk]}
        self._borrowed |= sound
        for rank, chunks in enumerate(team.allgather(list(sound), _WHAT)):
            self._servers.update(dict.fromkeys(chunks, rank))
            self._from_elsewhere.update(chunks)

    def _file_of(self, chunk: Chunk) -> str:
        return file_name(self.generation.attempt, chunk.rank, self._manifest.slot, chunk.file)

    def _bytes(self, chunk: Chunk, offset: int, length: int) -> Bytes:
        if chunk in self._borrowed:
            return self._borrowed[chunk][offset:][:length]
        key = chunk.rank, chunk.file
        if key not in self._files:
            name = self._file_of(chunk)
            self._files[key] = np.empty(0, np.uint8)
            if is_private(self._folder.parent):
                with suppress(OSError, ValueError), open(self._folder / name, "rb") as file:
                    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                    self._files[key] = np.frombuffer(memory, np.uint8)
        return self._files[key][chunk.position + offset :][:length]

    def _parts(self, spans: list[Span]) -> Iterator[tuple[Stripe, int, int, Bytes]]:
        """Spans cut at the ends of chunks: the stripe, the chunk in it, an offset and a buffer."""
        for rank, position, out in spans:
            chunks = self._chunks[rank]
            at = bisect_right(chunks, position, key=lambda entry: entry[0]) - 1
            while len(out):
                start, index, stripe = chunks[at]
                length = min(len(out), start + stripe.length - position)
                yield stripe, index, position - start, out[:length]
                out, position, at = out[length:], position + length, at + 1

    def _fetch(self, spans: list[Span]) -> None:
        """Fill the spans, in rounds that bound the memory for decoding. Collective."""
        parts, more = self._parts(spans), True
        while more:
            wanted: list[tuple[Chunk, int, Bytes]] = []
            decodes: list[tuple[bytes, list[Bytes], Bytes]] = []
            extra_bytes, unfinished = 0, False
            for stripe, index, offset, out in parts:
                chunks = stripe.chunks
                if chunks[index] in self._servers:
                    wanted.append((chunks[index], offset, out))
                    continue
                sound = [i for i, chunk in enumerate(chunks) if chunk in self._servers]
                survivors = tuple(sound[: len(stripe.data)])
                inputs = [np.empty_like(out) for _ in survivors]
                wanted += [(chunks[i], offset, b) for i, b in zip(survivors, inputs, strict=True)]
                decodes.append((erasure.recovery_row(index, survivors), inputs, out))
                extra_bytes += len(out) * len(inputs)
                if unfinished := extra_bytes >= STRIPE_BYTES // 2:
                    break
            self._transfer(wanted)
            for weights, inputs, out in decodes:
                erasure.combine(weights, inputs, out)
            [more] = self._team.any([unfinished], _WHAT)

    def _transfer(self, wanted: list[tuple[Chunk, int, Bytes]]) -> None:
        asks: list[list[tuple[Chunk, int, int]]] = [[] for _ in range(self._team.size)]
        receives = []
        for chunk, offset, out in wanted:
            server = self._servers[chunk]
            in_our_files = server in self._neighbours and chunk not in self._from_elsewhere
            if in_our_files or chunk in self._borrowed:
                out[:] = self._bytes(chunk, offset, len(out))
            else:
                asks[server].append((chunk, offset, len(out)))
                receives.append((server, out))
        asked = self._team.alltoall(asks, _WHAT)
        sends = [(peer, self._bytes(*ask)) for peer, theirs in enumerate(asked) for ask in theirs]
        self._team.exchange(sends, receives, _WHAT)


def _batches(reads: list[Read]) -> Iterator[list[tuple[int, int, int, list[Read]]]]:
    """Reads, joined where they adjoin: a rank, a range of its image, and the reads within."""
    batch: list[tuple[int, int, int, list[Read]]] = []
    total = 0
    for read in sorted(reads, key=lambda r: (r.rank, r.piece.position + r.offset)):
        low = read.piece.position + read.offset
        high = low + read.length
        served: list[Read] = []
        if batch and batch[-1][0] == read.rank and low < batch[-1][2] + SKIP_BYTES:
            _, low, end, served = batch.pop()
            high, total = max(high, end), total - (end - low)
        served.append(read)
        batch.append((read.rank, low, high, served))
        total += high - low
        if total >= READ_BYTES or len(batch) >= 1024:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
