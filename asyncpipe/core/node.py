"""A pipeline is a tree of nodes. Each declares what it is, and opens as a stream of chunks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from asyncpipe.core.chunk import Chunk, State, Stream
from asyncpipe.core.randomness import Seed

if TYPE_CHECKING:
    from asyncpipe.core.context import Context

ENDLESS = math.inf


class Traits(NamedTuple):
    """What holds for a node because of it or anything upstream. A string gives the reason."""

    live: bool = False
    on_demand: bool = False  # Reading ahead could swallow a message.
    unordered: str = ""  # A second pass may give another order.
    lossy: str = ""  # A second pass may skip other errors.
    unseeded: str = ""
    varies: str = ""  # Changes with the epoch, and no repeat numbers its passes.
    reshuffled: bool = False  # Which elements come first changes with the epoch.
    batched: bool = False  # stop() may end a batch early, which shifts all later ones.
    needs_epoch: str = ""  # Must be run with iterate(epoch=...).
    unresumable: str = ""
    shards: tuple[tuple[int, int], ...] = ()
    random_stages: int = 0
    device: Any = None  # The stage that put the elements on a GPU.

    @property
    def disagreement(self) -> str:
        """Why two ranks could see different sequences here, with the way out."""
        if self.unseeded:
            return f"{self.unseeded} has no seed: give it the same seed= on every rank"
        reason = self.unordered or self.lossy
        return reason and f"{reason}: move shard() before it"


_NO_TRAITS = Traits()


class Node:
    """One stage. A subclass declares itself in `__init__` and keeps no state of a run.

    `settings` are the arguments that decide the output, so a checkpoint must match them.
    """

    kind: str
    traits: Traits
    length: float | None = None  # An int, ENDLESS, or None when unknown.
    indexed = False
    replays = False  # Resumes by reading some of its input again.
    flushes = False  # Acts on the end of its input, so stop() takes it off the unbroken path.
    per_request = False  # Keeps the requests of a service apart.
    transparent = False  # Changes neither the elements' order nor the state.
    inner = False  # A part of the stage that follows it, sharing that stage's name and meter.
    bounded = False  # The user capped its read-ahead, so the run adds none.
    may_be_small = False  # `read_whole` is worth a try.
    dice: Seed | None = None
    learned = 0  # The concurrency that the autotuner last settled on; only a hint.
    content: tuple[Any, ...] = ()  # Functions and data that decide the output, for a disk cache.

    def __init__(self, *inputs: Node, **settings: Any) -> None:
        self.inputs = inputs
        self.settings = settings
        self.name = self.kind
        self.passes = Seed(0)  # Counts the epochs of a pipeline with no random stage.
        if len(inputs) > 1:
            columns = zip(*(source.traits for source in inputs), strict=True)
            self.traits = Traits(*(next(filter(None, values), values[0]) for values in columns))
            self.declare(random_stages=max(source.traits.random_stages for source in inputs))
        else:
            self.traits = inputs[0].traits if inputs else _NO_TRAITS
        if self.replays and self.traits.unordered:
            self.declare(
                unresumable=f"{self.kind} resumes by reading its input again, "
                f"but {self.traits.unordered}"
            )

    def run(self, context: Context, state: State) -> Stream:
        """The stage's async generator: from the start if `state` is None, else just past it."""
        raise NotImplementedError

    def read_whole(self, context: Context) -> list[Chunk] | None:
        """On a thread: all that `run` would give, or None unless that is little and sound."""
        return None

    def bind(self) -> Any:
        """Runs on the consumer's thread as a run starts; `context.shared.bound` has the result."""
        return None

    @property
    def source(self) -> Node:
        return self.inputs[0]

    def declare(self, **traits: Any) -> None:
        self.traits = self.traits._replace(**traits)

    def declare_random(self, seed: int | None, *, varies: bool = True) -> None:
        self.dice = Seed(seed)
        self.settings["seed"] = seed
        self.declare(
            random_stages=self.traits.random_stages + 1,
            unseeded=self.traits.unseeded or (self.kind if seed is None else ""),
            varies=self.traits.varies or (self.kind if varies else ""),
        )

    def declare_on_error(self, on_error: Any) -> None:
        if on_error != "raise":
            self.declare(lossy=f"{self.name} skips errors, which may not recur")

    def walk(self) -> Iterator[Node]:
        """Every node of the tree, each after its inputs."""
        for source in self.inputs:
            yield from source.walk()
        yield self

    def signature(self, closing: bool = True) -> list[str]:
        """What a checkpoint must match. `closing` means that only maps and buffers follow."""
        closes = closing and (self.transparent or self.kind == "map") and not self.replays
        lines = [line for source in self.inputs for line in source.signature(closes)]
        if not (self.transparent or self.inner):
            lines.append(
                self.describe("size")
                if closing and self.kind in ("batch", "padded_batch")
                else self.describe()
            )
        return lines

    def describe(self, *without: str) -> str:
        shown = (f"{key}={value!r}" for key, value in self.settings.items() if key not in without)
        return f"{self.kind}({', '.join(shown)})"


class Plan:
    """The part of `Pipeline` that stages know, so that a user's function can return one."""

    __slots__ = ("_node",)

    def __init__(self, node: Node) -> None:
        self._node = node
