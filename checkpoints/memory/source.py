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
from ..ranks.layout import RankLayout
from ..restore.resharding import READ_BYTES, SKIP_BYTES, PieceRead
from ..state.arrays import Bytes
from ..state.description import Description, Generation, digest, unseal
from . import erasure
from .buffers import MemoryManifest, SaveBuffer, file_name
from .housekeeping import is_private
from .remote import RemoteNodes
from .stripes import STRIPE_BYTES, Chunk, Stripe, lay_out

_WHAT = "restore()"
Span = tuple[int, int, Bytes]
"""A saved rank, a position in its image, and the buffer to fill from there."""


def find_manifests(
    layout: RankLayout, folder: Path, run: str, remote: RemoteNodes
) -> list[MemoryManifest]:
    """The manifest of each generation of which some node has an intact one. Collective."""
    found: dict[Generation, MemoryManifest] = {}
    group, sealed = layout.group, remote.manifests()
    if layout.leads_node and is_private(folder.parent):
        for path in folder.glob("*.manifest"):
            with suppress(OSError):
                sealed.append(path.read_bytes())
    for data in sealed:
        with suppress(Unreadable):
            manifest = unseal(data, MemoryManifest)
            if manifest.run == run:
                found[manifest.generation] = manifest
    senders: dict[Generation, int] = {}
    for rank, generations in enumerate(group.allgather(list(found), _WHAT)):
        for generation in generations:
            senders.setdefault(generation, rank)
    offered = [found[g] for g, sender in senders.items() if sender == group.rank]
    return [manifest for part in group.allgather(offered, _WHAT) for manifest in part]


class MemorySource:
    place = "in memory"

    def __init__(
        self, layout: RankLayout, folder: Path, manifest: MemoryManifest, remote: RemoteNodes
    ) -> None:
        self.generation = manifest.generation
        self.rebuilt_bytes = 0
        self._group, self._folder, self._manifest = layout.group, folder, manifest
        self._neighbours, self._remote = layout.neighbours, remote
        self._remote_copies: dict[Chunk, Bytes] = {}
        self._files: dict[tuple[int, str], Bytes] = {}
        self._servers: dict[Chunk, int] = {}
        self._from_remote: set[Chunk] = set()
        self._chunks: list[list[tuple[int, int, Stripe]]] = [[] for _ in manifest.sizes]

    def descriptions(self) -> list[Description]:
        self._locate_chunks()
        spans = [
            (rank, position, np.empty(length, np.uint8))
            for rank, (position, length) in enumerate(self._manifest.descriptions)
        ]
        self._fetch(spans)
        return [msgspec.json.decode(text.data, type=Description) for _, _, text in spans]

    def check(self, reads: list[PieceRead]) -> None:
        """Nothing is left to check, since `_locate_chunks` has hashed every chunk."""

    def read(self, reads: list[PieceRead]) -> None:
        batches = _batches(reads)
        while True:
            batch = next(batches, [])
            if not self._group.any([bool(batch)], _WHAT)[0]:
                return
            spans = [(rank, low, np.empty(high - low, np.uint8)) for rank, low, high, _ in batch]
            self._fetch(spans)
            for (_, low, data), (*_, served) in zip(spans, batch, strict=True):
                for read in served:
                    start = read.piece.position + read.offset - low
                    read.deliver(data[start : start + read.length])

    def spread_manifest(self) -> None:
        """Copy the manifest to every node, as a crash may have left it on one only. Collective."""
        if self._group.rank == self._neighbours[0] and is_private(self._folder.parent):
            buffer = SaveBuffer(
                self._folder, self.generation.attempt, self._group.rank, self._manifest.buffer
            )
            with suppress(OSError):  # a node that holds nothing has no folder
                buffer.seal(self._manifest)
        self._group.barrier(_WHAT)

    def set_aside(self) -> None:
        pattern = f"{self.generation.attempt}-*-{self._manifest.buffer}.*"
        self._remote_copies.clear()
        self._remote.remove(lambda name: fnmatchcase(name, pattern))
        if self._group.rank == self._neighbours[0]:
            for path in self._folder.glob(pattern):
                path.unlink(missing_ok=True)

    def _locate_chunks(self) -> None:
        """Find the rank that can serve each chunk. A chunk with a bad hash counts as lost."""
        manifest, intact = self._manifest, []
        expected: dict[Chunk, int] = {}
        hashes = [iter(of_rank) for of_rank in manifest.hashes]
        shape = manifest.sizes, manifest.parity, manifest.chunk_bytes
        stripes = [stripe for nodes in manifest.groups for stripe in lay_out(nodes, *shape)]
        for stripe in stripes:
            for index, chunk in enumerate(stripe.chunks):
                expected[chunk] = next(hashes[chunk.rank])
                if chunk.file == "data":
                    self._chunks[chunk.rank].append((chunk.position, index, stripe))
                if self._neighbours[chunk.rank % len(self._neighbours)] == self._group.rank:
                    data = self._bytes(chunk, 0, stripe.length)
                    if len(data) == stripe.length and digest(data) == expected[chunk]:
                        intact.append(chunk)
        for rank, chunks in enumerate(self._group.allgather(intact, _WHAT)):
            self._servers.update(dict.fromkeys(chunks, rank))
        self._copy_remote([(stripe, stripe.data) for stripe in stripes], expected)
        broken = [s for s in stripes if any(chunk not in self._servers for chunk in s.data)]
        self._copy_remote([(stripe, stripe.parity) for stripe in broken], expected)
        for of_rank in self._chunks:
            of_rank.sort()
        hosts: set[str] = set()
        for stripe in stripes:
            lost = [chunk for chunk in stripe.chunks if chunk not in self._servers]
            self.rebuilt_bytes += stripe.length * sum(chunk.file == "data" for chunk in lost)
            if len(lost) > len(stripe.parity):
                hosts.update(manifest.hosts[chunk.rank] for chunk in lost)
        if hosts:
            self._remote_copies.clear()
            raise Unreadable(
                f"what {', '.join(sorted(hosts))} held is missing or damaged, which is more than "
                f"parity {manifest.parity} can rebuild"
            )

    def _copy_remote(
        self, wanted: list[tuple[Stripe, tuple[Chunk, ...]]], expected: dict[Chunk, int]
    ) -> None:
        """Divide the chunks that only remote nodes have among the ranks, and copy them.

        It is collective. The copy is what is hashed and later read, so a remote node cannot fail a
        restore half-way.
        """
        group = self._group
        lengths = {
            chunk: stripe.length
            for stripe, chunks in wanted
            for chunk in chunks
            if chunk not in self._servers and self._file_of(chunk) in self._remote
        }
        if not lengths:
            return
        own = {
            c: np.zeros(n, np.uint8)
            for c, n in lengths.items()
            if c.rank % group.size == group.rank
        }
        self._remote.read([(self._file_of(c), c.position, data) for c, data in own.items()])
        intact = {chunk: data for chunk, data in own.items() if digest(data) == expected[chunk]}
        self._remote_copies |= intact
        for rank, chunks in enumerate(group.allgather(list(intact), _WHAT)):
            self._servers.update(dict.fromkeys(chunks, rank))
            self._from_remote.update(chunks)

    def _file_of(self, chunk: Chunk) -> str:
        return file_name(self.generation.attempt, chunk.rank, self._manifest.buffer, chunk.file)

    def _bytes(self, chunk: Chunk, offset: int, length: int) -> Bytes:
        if chunk in self._remote_copies:
            return self._remote_copies[chunk][offset:][:length]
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
                intact = [i for i, chunk in enumerate(chunks) if chunk in self._servers]
                survivors = tuple(intact[: len(stripe.data)])
                inputs = [np.empty_like(out) for _ in survivors]
                wanted += [(chunks[i], offset, b) for i, b in zip(survivors, inputs, strict=True)]
                decodes.append((erasure.recovery_row(index, survivors), inputs, out))
                extra_bytes += len(out) * len(inputs)
                if unfinished := extra_bytes >= STRIPE_BYTES // 2:
                    break
            self._transfer(wanted)
            for weights, inputs, out in decodes:
                erasure.combine(weights, inputs, out)
            [more] = self._group.any([unfinished], _WHAT)

    def _transfer(self, wanted: list[tuple[Chunk, int, Bytes]]) -> None:
        asks: list[list[tuple[Chunk, int, int]]] = [[] for _ in range(self._group.size)]
        receives = []
        for chunk, offset, out in wanted:
            server = self._servers[chunk]
            in_our_files = server in self._neighbours and chunk not in self._from_remote
            if in_our_files or chunk in self._remote_copies:
                out[:] = self._bytes(chunk, offset, len(out))
            else:
                asks[server].append((chunk, offset, len(out)))
                receives.append((server, out))
        asked = self._group.alltoall(asks, _WHAT)
        sends = [(peer, self._bytes(*ask)) for peer, theirs in enumerate(asked) for ask in theirs]
        self._group.exchange(sends, receives, _WHAT)


def _batches(reads: list[PieceRead]) -> Iterator[list[tuple[int, int, int, list[PieceRead]]]]:
    """Reads, joined where they adjoin: a rank, a range of its image, and the reads within."""
    batch: list[tuple[int, int, int, list[PieceRead]]] = []
    total = 0
    for read in sorted(reads, key=lambda r: (r.rank, r.piece.position + r.offset)):
        low = read.piece.position + read.offset
        high = low + read.length
        served: list[PieceRead] = []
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
