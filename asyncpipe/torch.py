"""A pipeline where PyTorch code expects a `DataLoader`."""

import copy
import logging
import sys
import weakref
from collections import UserDict
from collections.abc import Iterator
from typing import Any, Literal

from asyncpipe.core import checks
from asyncpipe.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    PipelineError,
    StateError,
    require,
)
from asyncpipe.cuda.leaves import as_tensors, map_arrays
from asyncpipe.pipeline import Pipeline
from asyncpipe.run import Run

require("torch", "torch")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

__all__ = ["Loader"]

_FAILED, _ENDED, _READY = range(3)
_END = object()
# Held weakly, so that destroy_process_group() joins the group's threads. One that is still letting
# go of a tensor when the interpreter exits aborts the process.
_ballot_groups: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()

logger = logging.getLogger("asyncpipe")


class Loader(torch.utils.data.IterableDataset[Any]):
    """Yields the pipeline's elements with their arrays as tensors, which share their memory.

        loader = Loader(pipe, uneven="stop")
        for epoch in range(loader.epoch, 10):
            loader.set_epoch(epoch)
            for images, labels in loader: ...

    `length` is what `len` says, for a pipeline that does not know its own; it cuts nothing short.
    Under torch.distributed, `uneven` says what happens when one rank runs out first. With "stop",
    for training, all ranks end the epoch there. With "keep", for validation, each delivers all that
    it has. `group` is the ranks that stop together, if not all; it must take CPU tensors.
    """

    def __init__(
        self,
        pipe: Pipeline[Any],
        length: int | None = None,
        *,
        uneven: Literal["stop", "keep"] | None = None,
        group: Any = None,
    ) -> None:
        if not isinstance(pipe, Pipeline):
            raise ArgumentTypeError(
                f"Loader takes a Pipeline, not {type(pipe).__name__}: "
                "try Loader(asyncpipe.from_iterable(dataset).shuffle().batch(32))"
            )
        self._pipe = pipe
        self._length = None if length is None else checks.integer("length", length, 0)
        self._uneven = checks.choice("uneven", uneven, "stop", "keep", None)
        self._group = group
        self._epoch = 0
        self._start: dict[str, Any] = {}  # The arguments of the next pass's `iterate`.
        self._run: Run[Any] | None = None  # The latest pass.
        self._received: Any = None  # Its state, if it has read an element that was not delivered.
        self._stops_together()

    def __len__(self) -> int:
        if self._length is not None:
            return self._length
        try:
            return len(self._pipe)
        except TypeError as error:
            raise TypeError(f"{error}; give the Loader a length=") from None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None}

    @property
    def epoch(self) -> int:
        """The epoch that was last set, restored or begun; 0 before any."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Number the next pass. A state of that epoch that was just loaded still applies."""
        epoch = checks.integer("epoch", epoch, 0)
        if "state" in self._start and epoch < self._epoch:
            raise StateError(
                f"set_epoch({epoch}) would train again on what the loaded state, of epoch "
                f"{self._epoch}, has passed: count from it, with range(loader.epoch, epochs)"
            )
        if "state" not in self._start or epoch > self._epoch:
            self._epoch, self._start = epoch, {"epoch": epoch}

    def state_dict(self) -> dict[str, Any]:
        """This rank's position, just past the last element that it received."""
        if self._start or self._run is None:
            self._start = self._start or {"epoch": self._epoch}
            with self._pipe.iterate(**self._start) as unstarted:
                return unstarted.state_dict()
        if isinstance(self._received, StateError):
            raise self._received
        state: dict[str, Any] = self._received or self._run.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any] | list[dict[str, Any]]) -> None:
        """Have the next pass give the rest of that epoch. A list is the states of all old ranks."""
        with self._pipe.iterate(state=state) as unstarted:
            self._epoch, self._start = unstarted.epoch, {"state": state}

    def __iter__(self) -> Iterator[Any]:
        if torch.utils.data.get_worker_info() is not None:
            raise PipelineError(
                "each DataLoader worker would deliver every sample of this Loader. Iterate the "
                "Loader itself, and end its pipeline in prefetch(executor='process')"
            )
        ballot = _Ballot(self._group) if self._stops_together() else None
        start, self._start = self._start, {}
        try:
            self._run, self._received = self._pipe.iterate(**start), None
        except Exception as error:
            if not start:
                error.add_note("asyncpipe: a Loader numbers a pass with set_epoch(epoch) before it")
            if ballot:
                ballot.cast(_FAILED, 0)
            raise
        self._epoch = self._run.epoch
        return self._deliver(self._run, ballot, is_whole="state" not in start)

    def _stops_together(self) -> bool:
        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return False
        if self._uneven is None:
            raise ArgumentError(
                "under torch.distributed, say what happens when one rank runs out first: "
                "uneven='stop' for training, or uneven='keep' for validation"
            )
        return self._uneven == "stop"

    def _deliver(self, run: Run[Any], ballot: "_Ballot | None", *, is_whole: bool) -> Iterator[Any]:
        with run:
            yield from map(_convert, self._in_step(run, ballot, is_whole) if ballot else run)

    def _in_step(self, run: Run[Any], ballot: "_Ballot", is_whole: bool) -> Iterator[Any]:
        steps = 0
        while True:
            try:
                self._received = run.state_dict()
            except StateError as refusal:
                self._received = refusal
            try:
                element = next(run, _END)
            except Exception:
                ballot.cast(_FAILED, run.epoch)
                raise
            worst, rank, best = ballot.cast(_ENDED if element is _END else _READY, run.epoch)
            if worst == _FAILED:
                raise PipelineError(f"the pipeline of rank {rank} failed; its log has the error")
            if worst == _ENDED:
                break
            self._received = None
            steps += 1
            yield element
            del element
        if best == _ENDED:
            return
        if is_whole and not steps:
            raise PipelineError(
                f"rank {rank} has no data at all, so no rank can train. If there are more ranks "
                "than files, shard the samples instead of the files, or write more files"
            )
        logger.warning(
            "epoch %d stops on all ranks after %d steps, because rank %d has run out; "
            "what the others have left is not delivered",
            run.epoch, steps, rank,
        )  # fmt: skip


class _Ballot:
    """One small collective a step, in a CPU group of its own, so that it waits for no GPU."""

    def __init__(self, group: Any) -> None:
        if group is None and dist.group.WORLD not in _ballot_groups:
            _ballot_groups[dist.group.WORLD] = weakref.ref(dist.new_group(backend="gloo"))
        self._get_group = _ballot_groups[dist.group.WORLD] if group is None else lambda: group

    def cast(self, status: int, epoch: int) -> tuple[int, int, int]:
        """The worst status of any rank, a rank that has it, and the best status."""
        ranks = dist.get_world_size()
        votes = torch.tensor(
            [status * ranks + dist.get_rank(), -status, epoch, -epoch], device="cpu"
        )
        dist.all_reduce(votes, dist.ReduceOp.MIN, self._get_group())
        lowest, best, earliest, latest = votes.tolist()
        worst, rank = divmod(lowest, ranks)
        if worst != _FAILED and earliest != -latest:
            raise PipelineError(
                f"the ranks are in different epochs, {earliest} and {-latest}: "
                "call set_epoch with the same number on each"
            )
        return worst, rank, -best


def _convert(element: Any) -> Any:
    if type(element) not in (tuple, dict) and isinstance(element, UserDict):
        batch = copy.copy(element)  # A tokenizer's output, which must keep its .to(device).
        batch.data = _convert(dict(element.data))
        return batch
    if cupy := sys.modules.get("cupy"):
        share = torch.utils.dlpack.from_dlpack
        element = map_arrays(lambda x: share(x) if isinstance(x, cupy.ndarray) else x, element)
    return as_tensors(element)
