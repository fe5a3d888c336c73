"""The process group and the store of the torch.distributed backend. Importing it imports torch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .background import PendingCall, pending_of
from .communicator import Communicator, Compression, Op, session_of

BACKEND = "ranktide"

_OPS: dict[str, Op] = {"SUM": "sum", "AVG": "mean", "MIN": "min", "MAX": "max", "PRODUCT": "prod"}

Tensors = list[torch.Tensor]


class Work(dist.Work):
    """An operation that is complete already, or else is so when all of `calls` are."""

    def __init__(self, result: Tensors, calls: Sequence[PendingCall[Any]] = ()) -> None:
        super().__init__()
        self._calls = calls
        self._result = result
        ended: torch.futures.Future[Any] = torch.futures.Future()
        # torch's C++ sees an error only if a callback raises it.
        self.future = ended.then(lambda _: _outcome(calls, result))
        if not calls:
            ended.set_result(None)
            return
        calls[-1].add_done_callback(lambda _: ended.set_result(None))
        if torch._C._current_graph_task_id() != -1:
            # This runs before DDP's own wait, which would turn our errors into RuntimeError.
            torch.autograd.Variable._execution_engine.queue_callback(self._wait_for_calls)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and futures.wait(self._calls, timeout.total_seconds()).not_done:
            raise TimeoutError(
                f"The all_reduce is still waiting for another rank after {timeout}. Leave its "
                "tensor alone, and wait again."
            )
        self._wait_for_calls()
        return True

    def is_completed(self) -> bool:
        return all(call.done() for call in self._calls)

    def get_future(self) -> torch.futures.Future[Tensors]:
        """Only DDP's own reducer, which the autograd engine calls, gets an unfinished future.

        Others may attach a callback that makes a collective call. On the background thread that
        would wait for itself, or take a different place in the order of calls on each rank.
        """
        caller = (frame := inspect.currentframe()) and frame.f_back
        del frame  # It would refer to itself.
        if not caller or caller.f_code.co_name != "_engine_run_backward":
            for call in self._calls:
                call.settle()
            with suppress(RuntimeError):  # The future keeps its error for the caller.
                self.future.wait()
        return self.future

    def result(self) -> Tensors:
        return self._result

    def _wait_for_calls(self) -> None:
        for call in self._calls:
            call.wait()


def _outcome(calls: Sequence[PendingCall[Any]], result: Tensors) -> Tensors:
    for call in calls:
        call.result()
    return result


def _unsupported(name: str) -> Callable[..., NoReturn]:
    # torch's own error would be that no backend is associated with the CPU.
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            f"The {BACKEND} backend has all_reduce, broadcast, all_gather, reduce_scatter, "
            f"all_to_all and barrier, but not {name}; use the mpi4py communicator for that."
        )

    return refuse


class Group(dist.ProcessGroup):
    """The backend's process group. With no communicator it has one rank, and never touches MPI."""

    def __init__(self, communicator: Communicator | None, owned: bool = False) -> None:
        place = (communicator.rank, communicator.size) if communicator else (0, 1)
        super().__init__(*place)  # type: ignore[call-arg,arg-type]
        self.communicator = communicator
        self._owned = owned
        # Within a node the cores themselves do the work, so there is no wait to hide.
        self._overlaps = communicator is not None and len(communicator.nodes) > 1
        self._name = self._description = ""

    def getBackendName(self) -> str:
        return BACKEND

    # torch keeps these two in a group's backends, and this group has none.
    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def shutdown(self) -> None:
        if self._owned and self.communicator:
            self._owned = False
            self.communicator.close()
            self.communicator.mpi.free()

    def reduce_all(
        self,
        tensors: Tensors,
        op: Op,
        compress: Compression | None = None,
        residual: Any = None,
        may_overlap: bool = True,
    ) -> Work:
        calls = []
        for tensor in tensors:
            if self.communicator and self._overlaps and may_overlap:
                started = self.communicator.iallreduce(tensor, op, compress, residual=residual)
                calls.append(pending_of(started))
            elif self.communicator:
                self.communicator.allreduce(tensor, op, compress, residual=residual)
        return Work(tensors, calls)

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:  # type: ignore[override]
        return self.reduce_all(
            tensors, self._op_of(opts), may_overlap=getattr(opts, "asyncOp", True)
        )

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:  # type: ignore[override]
        if self.communicator:
            for tensor in tensors:
                self.communicator.broadcast(tensor, opts.rootRank if opts else 0)
        return Work(tensors)

    def allgather(self, outputs: list[Tensors], tensors: Tensors, opts: Any = None) -> Work:  # type: ignore[override]
        for rows, tensor in zip(outputs, tensors, strict=True):
            self._check_rows("all_gather", rows, tensor)
            gathered = tensor.new_empty((self.size(), *tensor.shape))
            self.all_gather_single(gathered, tensor)
            _unstack(gathered, rows)
        return Work([row for rows in outputs for row in rows])

    def all_gather_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None
    ) -> Work:
        return self._move("allgather", tensor, tensor.shape, output, (self.size(), *tensor.shape))

    def all_gather_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Work:
        for output, tensor in zip(outputs, tensors, strict=True):
            self.all_gather_single(output, tensor)
        return Work(outputs)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:  # type: ignore[override]
        for output, rows in zip(outputs, inputs, strict=True):
            self._check_rows("reduce_scatter", rows, output)
            self.reduce_scatter_single(output, torch.stack(rows), opts)
        return Work(outputs)

    def reduce_scatter_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None
    ) -> Work:
        rows = (self.size(), *output.shape)
        return self._move(
            "reduce_scatter", tensor, rows, output, output.shape, op=self._op_of(opts)
        )

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Work:
        for output, tensor in zip(outputs, tensors, strict=True):
            self.reduce_scatter_single(output, tensor, opts)
        return Work(outputs)

    def alltoall(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> Work:
        for rows in (outputs, tensors):
            self._check_rows("all_to_all", rows, tensors[0])
        stacked = torch.stack(tensors)
        self.all_to_all_single(exchanged := torch.empty_like(stacked), stacked, [], [])
        _unstack(exchanged, outputs)
        return Work(outputs)

    def all_to_all_single(
        self,
        output: torch.Tensor,
        tensor: torch.Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any = None,
    ) -> Work:
        if any(split * self.size() != len(tensor) for split in [*output_splits, *input_splits]):
            self._decline("all_to_all")
            _unsupported("all_to_all with unequal splits")()
        rows = (self.size(), tensor.numel() // self.size())
        return self._move("alltoall", tensor, rows, output, rows)

    def barrier(self, opts: Any = None) -> Work:
        if self.communicator:
            self.communicator.barrier()
        return Work([])

    def _move(
        self,
        collective: str,
        tensor: torch.Tensor,
        shape: Sequence[int],
        output: torch.Tensor,
        output_shape: Sequence[int],
        **options: Any,
    ) -> Work:
        sizes = (torch.Size(shape).numel(), torch.Size(output_shape).numel(), tensor.dtype)
        if (tensor.numel(), output.numel(), output.dtype) != sizes:
            self._decline(collective)
            raise ValueError(
                f"{collective} on {self.size()} ranks needs room for {sizes[1]} values of "
                f"{tensor.dtype} from an input of {sizes[0]}, and was given {output.numel()} of "
                f"{output.dtype} from {tensor.numel()}."
            )
        source, target = tensor.detach().reshape(shape), output.detach().contiguous()
        if self.communicator:
            getattr(self.communicator, collective)(source, out=target.view(output_shape), **options)
        else:
            target.copy_(source.reshape(target.shape))
        if not output.is_contiguous():
            output.detach().copy_(target)
        return Work([output])

    def _decline(self, name: str) -> None:
        if self.communicator:
            session_of(self.communicator).decline(name)

    def _op_of(self, options: Any) -> Op:
        name = options.reduceOp.op.name if options else "SUM"
        if name not in _OPS:
            self._decline("a reduction")
            raise ValueError(f"Cannot reduce with {name}; choose from {', '.join(_OPS)}.")
        return _OPS[name]

    def _check_rows(self, name: str, rows: Tensors, like: torch.Tensor) -> None:
        # copy_ would quietly cast or expand.
        if [(row.shape, row.dtype) for row in rows] != [(like.shape, like.dtype)] * self.size():
            self._decline(name)
            raise ValueError(
                f"{name} needs room for {self.size()} tensors of {like.dtype} with shape "
                f"{tuple(like.shape)}, one for each rank."
            )

    allreduce_coalesced = allreduce
    # Their names in earlier versions of torch.
    _allgather_base = all_gather_single  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]
    reduce = _unsupported("reduce")
    gather = _unsupported("gather")
    scatter = _unsupported("scatter")
    send = _unsupported("send")
    recv = recv_anysource = _unsupported("recv")


def _unstack(stacked: torch.Tensor, rows: Tensors) -> None:
    for row, values in zip(rows, stacked, strict=True):
        row.detach().copy_(values)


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

    def clone(self) -> PrivateStore:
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
