"""`stop()`: how the request reaches the sources, and how their end travels back down.

A source that has stopped raises `Stopped`, so no stage takes that for the end of the data.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from asyncpipe.core.chunk import After, refused
from asyncpipe.core.node import Node
from asyncpipe.core.traits import Traits

# A live stage that has just given a chunk may offer this in place of the next pull, which costs
# several times as much. Without waiting, it gives one element in a list, and meters it from the
# time that it is told. If it gives None, its stream must be pulled at once, in the same task.
Shortcut = Callable[[float], list[Any] | None]


class Stopped(BaseException):
    """The elements up to here have been given, and `stop()` keeps the rest back."""


class Stop:
    """Whether `stop()` was called, and whom to tell."""

    __slots__ = ("listeners", "requested", "urgent")

    def __init__(self) -> None:
        self.requested = False
        self.listeners: set[Callable[[], object]] = set()  # Called on the loop.
        self.urgent: set[Callable[[], object]] = set()  # Called at once, on any thread.

    def request(self) -> None:
        self.requested = True
        for listener in self.urgent.copy():
            listener()

    def announce(self) -> None:
        self.request()
        while self.listeners:
            self.listeners.pop()()

    def check(self) -> None:
        if self.requested:
            raise Stopped


class Status:
    """The traits of one open stage that its lanes, or those upstream, may still change."""

    __slots__ = (
        "_buffers", "_seed", "consumer", "draining", "input_may_be_live", "lossy", "may_be_live",
        "on_demand", "random", "repeats", "shortcut",
    )  # fmt: skip

    def __init__(self, node: Node | None = None, consumer: Status | None = None) -> None:
        traits = node.traits if node else Traits.merged([])
        self.consumer = consumer
        self.may_be_live = self.input_may_be_live = False  # Until such a source is opened.
        self.repeats = traits.repeats
        self.on_demand, self.lossy = traits.on_demand, bool(traits.lossy)
        self.random = False  # A lane has had a random stage.
        self.draining = False  # It is giving what it held when its input stopped.
        self.shortcut: Shortcut | None = None  # That its input offers.
        self._seed = node and node.seed
        self._buffers = bool(node and node.buffers)
        if node and traits.may_be_live and not node.inputs:
            self.learn(Traits(may_be_live=True))

    def learn(self, lane: Traits) -> None:
        """Tell this stage, and all after it, of a lane that it has opened."""
        status: Status | None = self
        on_demand = lane.on_demand
        while status is not None:
            on_demand = on_demand and not status._buffers
            status.on_demand |= on_demand
            status.may_be_live |= lane.may_be_live
            status.input_may_be_live |= lane.may_be_live and status is not self
            status.lossy |= bool(lane.lossy)
            status.repeats |= lane.repeats
            status.random |= bool(lane.random_stages)
            if status.random and status._seed:
                status._seed.counts = True
            status = status.consumer

    def offer(self, shortcut: Shortcut | None) -> None:
        if self.consumer is not None:
            self.consumer.shortcut = shortcut

    def as_traits(self) -> Traits:
        lossy = "a lane skips errors" if self.lossy else ""
        return Traits(
            may_be_live=self.may_be_live,
            lossy=lossy,
            random_stages=self.random,
            repeats=self.repeats,
        )

    def drain(self) -> bool:
        """An input has stopped. Must the stage give what it holds, at the price of its state?"""
        self.draining = self.may_be_live
        return self.draining


def cut_short(stage: str) -> After:
    """The position of what a stage gave only because of `stop()`."""
    return partial(
        refused,
        f"stop() made {stage} give up what it held, since its input may be live. Take the state "
        "before calling stop(), or leave the loop with break",
    )
