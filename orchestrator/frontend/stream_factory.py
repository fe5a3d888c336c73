"""Makes a run's streams, with their keepers and loaders."""

import os
import pickle
import time
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from xxhash import xxh3_128_hexdigest

from ranktide.common.run_folder import RunFolder
from ranktide.streams.buffers import Buffer, whole_number
from ranktide.streams.checks.finite_option import parse_finite
from ranktide.streams.datasets.settings import Keep

from ..control.calls.internal_calls import KEEPER, LOADER, InternalCallSpec
from ..control.streams.keeper import DatasetTarget, Keeping
from ..control.streams.loader import Loader
from ..control.streams.state import StreamState
from ..stream import Stream
from .call_builder import CallBuilder

if TYPE_CHECKING:
    from ranktide.streams.datasets.dataset import Dataset

    from ..control.calls.table import CallTable

SALVAGE_S = 20.0


class StreamFactory:
    def __init__(self, preparer: CallBuilder, folder: RunFolder) -> None:
        self._preparer, self._controller, self._folder = preparer, preparer.controller, folder
        self._by_name: dict[str, Stream] = {}
        self._replays: Counter[str] = Counter()

    def open(
        self,
        name: str,
        buffer: Buffer | None,
        keep: bool | Keep,
        max_failures: int,
        atomic: bool | None,
        finite: bool | Iterable[str],
    ) -> Stream:
        if not isinstance(name, str) or not name.isprintable() or not name:
            raise ValueError(f"A stream's name is printable text, not {name!r}.")
        if name in self._by_name:
            raise ValueError(
                f"This run has a stream named {name!r} already. Choose another name. Or, to run "
                "it again, close() this Run and open a new one, which reuses what is finished."
            )
        if not isinstance(keep, bool | Keep):
            raise TypeError(f"keep is True, False or a Keep(...), not {keep!r}.")
        if not isinstance(atomic, bool | None):
            raise TypeError(f"atomic is True or False, not {atomic!r}.")
        limit = whole_number("max_failures", max_failures, 0)
        atomic = limit > 0 if atomic is None else atomic
        state, shelf = (
            StreamState(name, _checked(buffer), limit, atomic, parse_finite(finite)),
            None,
        )
        if keep:
            from ranktide.workers.internal_calls import keeper  # it brings h5py

            shelf = self._shelf(name, Keep() if keep is True else keep)
            book, post = self._controller.book, self._preparer.post(KEEPER, keeper.keep, True)
            state.keep = Keeping(book, post, state, shelf)
            state.loader = Loader(book, self._loader_post(), state, state.keep.source_of)
        stream = self._by_name[name] = Stream(self._controller, state, shelf)
        return stream

    def replay(
        self,
        dataset: "Dataset | str | os.PathLike[str]",
        buffer: Buffer | None,
        epochs: int,
        finite: bool | Iterable[str] | None,
    ) -> Stream:
        from ranktide.streams.datasets.dataset import Dataset, catalogue_of, open_dataset
        from ranktide.streams.datasets.settings import read_finite

        from ..control.streams.dataset_replay import ReplayState

        buffer, epochs = _checked(buffer), whole_number("epochs", epochs, 1)
        if isinstance(dataset, str | os.PathLike):
            dataset = open_dataset(dataset)
        elif not isinstance(dataset, Dataset):
            raise TypeError(
                f"replay takes a dataset or its folder, not {dataset!r}. A kept stream gives one "
                "by .dataset()."
            )
        checked = read_finite(dataset.path) if finite is None else parse_finite(finite)
        # The name goes into the reader's key, so no unrelated replay may change it.
        data, labels = f"{dataset.identity} {epochs}", catalogue_of(dataset).labels()
        if len(labels) < len(dataset.members):  # the reader's ledger counts by batch
            data += f" {xxh3_128_hexdigest(labels.tobytes())}"
        name = f"replay of {dataset.identity[:8]}" + (f", {epochs} epochs" if epochs > 1 else "")
        self._replays[name] += 1
        if (count := self._replays[name]) > 1:
            name += f" ({count})"
        state = ReplayState(name, buffer, labels, epochs, checked)
        source = pickle.dumps(dataset)
        state.loader = Loader(self._controller.book, self._loader_post(), state, lambda _: source)
        stream = self._by_name[name] = Stream(self._controller, state, data=data)
        return stream

    def close(self) -> None:
        for stream in self._by_name.values():
            stream.close()

    def salvage(self) -> None:
        """The run is ending early. Let the keepers store the members that have succeeded."""
        controller = self._controller
        shelves = [k.shelf for k in controller.book.streams.keeping if k.has_unsealed]
        if not shelves:
            return
        controller.post(_wind_up_keepers)
        deadline = time.monotonic() + SALVAGE_S
        for shelf in shelves:
            while not (shelf.over.wait(0.05) or controller.ended.is_set()):
                if time.monotonic() > deadline:
                    return

    def _shelf(self, name: str, settings: Keep) -> DatasetTarget:
        directory = self._folder.dataset(name)
        for other in self._by_name.values():
            # Some file systems ignore case.
            if other._shelf and other.directory.name.lower() == directory.name.lower():
                raise ValueError(
                    f"The streams {other.name!r} and {name!r} would both be kept in {directory}. "
                    "Choose names that differ more."
                )
        return DatasetTarget(directory, settings)

    def _loader_post(self) -> InternalCallSpec:
        from ranktide.workers.internal_calls import loader

        return self._preparer.post(LOADER, loader.load, False)


def _wind_up_keepers(book: "CallTable") -> None:
    for keeping in book.streams.keeping:
        keeping.wind_up()


def _checked(buffer: Buffer | None) -> Buffer | None:
    if not isinstance(buffer, Buffer | None):
        raise TypeError(f"A stream's buffer is a Fifo, a Firo or a Reservoir, not {buffer!r}.")
    return buffer
