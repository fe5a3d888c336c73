"""The store of ranks that have met through MPI. Importing this module imports torch."""

from datetime import timedelta

import torch.distributed as dist

from .process_group import BACKEND


class PrivateStore(dist.Store):
    """A store that no other rank can write to, so a wait for a missing key fails at once."""

    def __init__(self) -> None:
        super().__init__()
        self._values = dist.HashStore()
        _alive.append(self)

    def set(self, key: str, value: str) -> None:
        self._values.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values.get(key)

    def add(self, key: str, value: int) -> int:
        return self._values.add(key, value)

    def check(self, keys: list[str]) -> bool:
        return self._values.check(keys)

    def delete_key(self, key: str) -> bool:
        return self._values.delete_key(key)

    def clone(self) -> "PrivateStore":
        return self

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        if not self.check(keys):
            raise RuntimeError(
                f"The ranks of the {BACKEND} backend share no torch store, so another backend "
                "cannot connect them. Leave backend= out of new_group, or first call "
                "torch.distributed.init_process_group yourself, with a shared store."
            )


# torch keeps only the C++ half of a store alive.
_alive: list[PrivateStore] = []
