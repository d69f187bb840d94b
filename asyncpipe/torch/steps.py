"""A run as a series of steps, alone or in step with other ranks."""

import copy
import json
import sys
from collections import UserDict
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from asyncpipe.core import tree
from asyncpipe.core.errors import PipelineError, StateError
from asyncpipe.cuda.leaves import as_tensors, map_arrays
from asyncpipe.run import Run
from asyncpipe.torch.exchange import Delivery, Exchange, Message, Messages, rank_and_count
from asyncpipe.torch.lengths import Lengths
from asyncpipe.torch.position import RankState

_FAILED, _ENDED, _READY = range(3)
# How long a loop that is left waits for its last message. Gloo must not be at work at the exit.
_PARTING_SECONDS = 10
_SHAREABLE = frozenset(map(np.dtype, "?bBhHiIlLqQefd"))

States = Callable[[], list[RankState]]


class Step(NamedTuple):
    element: Any
    states: States  # Of the ranks, just past their elements. It never waits for another rank.
    rows: list[int] | None = None  # In each rank's element; 0 where that only fills in.


Steps = Generator[Step, None, None]


def alone(run: Run[Any]) -> Steps:
    rank, count = rank_and_count()
    for element in run:
        yield Step(to_tensors(element), partial(_own_only, rank, count, run._lazy_state()))
        del element


def own_states(state: Callable[[], dict[str, Any]]) -> list[RankState]:
    return _own_only(*rank_and_count(), state)


def _own_only(rank: int, count: int, state: Callable[[], dict[str, Any]]) -> list[RankState]:
    states: list[RankState] = [None] * count
    try:
        states[rank] = state()
    except StateError as refusal:
        states[rank] = str(refusal)
    return states


def to_tensors(element: Any) -> Any:
    kind = type(element)  # The usual kinds come first, since this is a part of every step.
    if kind is np.ndarray and element.dtype in _SHAREABLE and _is_plain(element):
        return torch.from_numpy(element)
    if kind is torch.Tensor:
        return element
    if kind is dict:
        return {key: to_tensors(value) for key, value in element.items()}
    if kind is tuple:
        return tuple(map(to_tensors, element))
    if isinstance(element, UserDict):
        batch = copy.copy(element)  # A tokenizer's output, which must keep its .to(device).
        batch.data = to_tensors(dict(element.data))
        return batch
    if cupy := sys.modules.get("cupy"):
        share = torch.utils.dlpack.from_dlpack
        element = map_arrays(lambda x: share(x) if isinstance(x, cupy.ndarray) else x, element)
    return as_tensors(element)


def _is_plain(array: Any) -> bool:
    # NumPy calls an array contiguous whatever its strides are on axes of length 0 or 1.
    return bool(array.flags.carray and min(array.shape, default=2) > 1)


def rows_in(element: Any) -> int:
    """How many samples a batch holds, going by its first tensor or list."""
    for _, leaf in tree.leaves(element):
        if isinstance(leaf, list) or getattr(leaf, "ndim", 0) > 0:
            return len(leaf)
    return 1


def marking_last(steps: Steps) -> Generator[tuple[Step, bool], None, None]:
    """Each step, and whether it is the last. An error still comes after the steps before it."""
    with closing(steps):
        step = next(steps, None)
        while step is not None:
            try:
                following = next(steps, None)
            except Exception:
                yield step, False
                raise
            yield step, following is None
            step = following


class _Offer(NamedTuple):
    """What a rank has for the next step."""

    element: Any
    error: Exception | None
    delivery: Delivery


class InStep:
    """The steps that all ranks take together.

    Each rank reads one element ahead and tells the others of it, and of its state past it, while
    the trainer works on the element before. So every rank knows every state, and none waits.
    """

    def __init__(
        self,
        exchange: Exchange,
        get_epoch: Callable[[], int],
        lengths: Lengths,
        on_uneven: Callable[[int, int], None],
        *,
        fills_in: bool,
    ) -> None:
        self._exchange = exchange
        self._get_epoch = get_epoch
        self._lengths = lengths
        self._length: int | None = None  # This rank's, as its run has found it.
        self._on_uneven = on_uneven  # Given the rank that ran out first, and the steps taken.
        self._fills_in = fills_in  # Such a rank repeats an element, until all have run out.
        self._rank, self._count = rank_and_count()

    def steps(self, own: Steps) -> Steps:
        filler, taken = None, 0
        offer = self._offer(own)
        try:
            while _READY in (messages := self._settle(offer)).statuses:
                if _ENDED in messages.statuses and not self._fills_in:
                    self._on_uneven(self._exchange.ranks[messages.statuses.index(_ENDED)], taken)
                    return
                if not taken and _ENDED in messages.statuses:  # A rank has no data at all.
                    filler = self._exchange.share(offer.element, messages.statuses.index(_READY))
                has_own = messages.statuses[self._exchange.own] == _READY
                element, taken = offer.element if has_own else filler, taken + 1
                filler = element if self._fills_in else None
                offer = self._offer(own)
                yield Step(element, partial(self._states, messages), messages.rows)
                del element
        finally:
            own.close()
            offer.delivery.wait(_PARTING_SECONDS)

    def _offer(self, own: Iterator[Step]) -> _Offer:
        send = self._exchange.send
        try:
            step = next(own, None)
            if self._length is None:
                self._length = self._lengths.to_send()
        except Exception as error:
            return _Offer(None, error, send(partial(Message, _FAILED)))
        if step is None:
            return _Offer(
                None, None, send(partial(Message, _ENDED, self._get_epoch(), 0, self._length))
            )
        return _Offer(
            step.element, None, send(partial(self._write, self._get_epoch(), self._length, step))
        )

    def _write(self, epoch: int, length: int, step: Step) -> Message:
        state = json.dumps(step.states()[self._rank]).encode()
        return Message(_READY, epoch, rows_in(step.element), length, state)

    def _settle(self, offer: _Offer) -> Messages:
        messages = offer.delivery.receive()
        if offer.error is not None:
            raise offer.error
        if _FAILED in messages.statuses:
            rank = self._exchange.ranks[messages.statuses.index(_FAILED)]
            raise PipelineError(f"the pipeline of rank {rank} failed; its log has the error")
        if (earliest := min(messages.epochs)) != (latest := max(messages.epochs)):
            raise PipelineError(
                f"the ranks are in different epochs, {earliest} and {latest}: "
                "call set_epoch with the same number on each"
            )
        self._lengths.of_ranks = messages.lengths
        return messages

    def _states(self, messages: Messages) -> list[RankState]:
        states: list[RankState] = [None] * self._count
        for at, rank in enumerate(self._exchange.ranks):
            states[rank] = json.loads(messages.text(at) or "null")
        return states
