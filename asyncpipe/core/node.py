"""A pipeline is a tree of nodes. Each declares what it is, and opens as a stream of chunks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

from asyncpipe.core import handover
from asyncpipe.core.chunk import Chunk, State, Stream
from asyncpipe.core.errors import ArgumentError, StateError
from asyncpipe.core.randomness import Seed
from asyncpipe.core.traits import CONSUMER_NEEDS, Needs, Traits

if TYPE_CHECKING:
    from asyncpipe.core.context import Context, Shared
    from asyncpipe.core.handover import Change

# On a thread: all that a node's `run` would give, or None unless that is little and has no fault.
WholeReader = Callable[["Context"], Chunk | None]

ENDLESS = math.inf
MOST_DEPTH = 128  # Each stage in a row takes a few frames of Python's stack.
MOST_STAGES = 100_000
INDEX_HINT = "Give the reader index=True, with no function between it and this"


class Node:
    """One stage. A subclass sets `kind`, implements `run`, and keeps no state of a run.

    `settings` are the arguments that decide the output, so a checkpoint must match them.
    Everything else here has a default that is right for any stage, if not always the fastest.
    """

    kind: str
    traits: Traits
    length: float | None = None  # An int, ENDLESS, or None when unknown.
    content: tuple[Any, ...] = ()  # Functions and data that decide the output, for a disk cache.
    storage: Any = None  # Through which it reaches the files that its elements name.
    seed: Seed | None = None
    indexed = False  # It is an `Indexed` that can give any element at once.
    joins = False  # It is a `Joining` over such stages.
    takes_back = False  # After resharding, its `leftovers` come in again as its input.
    servable = False  # It keeps the requests of a service apart.
    splits = False  # It heeds `Lineage.split`, so several workers can share its work.
    keeps_history = False  # If it is replayed, its state tells of all the elements behind it.
    immovable = ""  # Why it cannot run in a worker process, with the way out.
    starts_fusion = False  # It may read a sync iterator, and have the next functions run there.
    calls: Any = None  # The `Calls` of a stage that has a stream of them.
    buffers = False  # It reads ahead because the user asked it to.
    bounded = False  # The user capped its read-ahead, so the run adds none.
    # Set by the planner, on the copy of the node that runs.
    needs = Needs()
    fusion: tuple[object, int] | None = None  # Its group of fused stages, and its place there.

    def __init__(self, *inputs: Node, **settings: Any) -> None:
        self.inputs = inputs
        self.settings = settings
        self.name = self.kind
        self.traits = Traits.merged([source.traits for source in inputs])
        self.passes = Seed(0)  # Counts the epochs of a pipeline with no random stage.
        self._replays = False
        self._depth: int = 1 + max([source._depth for source in inputs], default=0)
        self._stages: int = 1 + sum([source._stages for source in inputs])
        if self._depth > MOST_DEPTH or self._stages > MOST_STAGES:
            raise ArgumentError(
                f"a pipeline can have at most {MOST_DEPTH} stages in a row and {MOST_STAGES:,} in "
                "all. Do several steps in one map, and give concatenate all its inputs at once"
            )

    def run(self, context: Context, state: State) -> Stream:
        """The stage's async generator: from the start if `state` is None, else just past it."""
        raise NotImplementedError

    def resume(self, context: Context, state: State) -> Stream:
        """How a context opens the stage."""
        if type(state) is dict and "owed" in state:
            return handover.resume(self, context, state)
        return self.run(context, state)

    def measure(self) -> float | None:
        """Its `length`, for a stage where that follows from its inputs' as they now stand."""
        return self.length

    def find_length(self) -> None:
        """For a source whose length takes I/O to learn. It blocks, and is called only by `len`."""

    def needs_of_input(self, needs: Needs) -> Needs:
        # A stage that replays is itself a buffer of the user's.
        return Needs(most_ahead=None if self._replays else needs.most_ahead)

    def describe(self, needs: Needs = needs) -> str:
        """What a checkpoint must match. It is empty if the stage leaves no trace in one."""
        return describe(self.kind, self.settings)

    def hand_over(self, states: list[State], change: Change) -> State:
        """This rank's state, from those of the ranks before it. See `core/handover.py`."""
        raise handover.refusal(f"{self.name} cannot hand over where it stands")

    def goes_by_index(self, version: int) -> bool:
        """Whether its state is a position in an order, in a pass that began in that format."""
        return self.indexed

    def owes(self, state: State) -> bool:
        """Whether it holds elements there, which `leftovers` gives."""
        return False

    def leftovers(self, context: Context, state: State) -> Stream:
        raise NotImplementedError

    async def files(self, context: Context) -> list[Any]:
        """The files that it is known to read or list, for a disk cache to watch."""
        return []

    def origin(self) -> Any:
        """For a source: what sets its disk cache apart from those of others in one folder."""
        return self.length

    def in_memory(self) -> tuple[int, Callable[[int], Any]] | None:
        """For a source that the user built and that is cheap to look into: its length and items."""
        return None

    def whole_reader(self) -> WholeReader | None:
        """For a node that may be a small file."""
        return None

    def bind(self, shared: Shared) -> None:
        """Runs on the consumer's thread as a run starts."""

    @property
    def source(self) -> Node:
        return self.inputs[0]

    @property
    def indexable(self) -> bool:
        return self.indexed or self.joins

    @property
    def could_have_index(self) -> bool:
        """Whether a reader upstream was made without `index=`."""
        return any(source.could_have_index for source in self.inputs)

    def open_ahead(self, context: Context, state: State) -> Stream:
        """This node as the `Input` of a helper."""
        return context.open_ahead(self, state)

    def declare(self, **traits: Any) -> None:
        self.traits = self.traits._replace(**traits)

    def declare_random(self, seed: int | None, *, varies: bool = True) -> None:
        self.seed = Seed(seed)
        self.settings["seed"] = seed
        self.declare(
            random_stages=self.traits.random_stages + 1,
            unseeded=self.traits.unseeded or (self.kind if seed is None else ""),
            varies=self.traits.varies or (self.kind if varies else ""),
        )

    def declare_on_error(self, on_error: Any) -> None:
        if on_error != "raise":
            self.declare(lossy=f"{self.name} skips errors, which may not recur")

    def declare_replay(self) -> None:
        """Refuses an unordered input before the first element, and not only with it."""
        self._replays = True
        if self.traits.unordered:
            self.declare(unresumable=cannot_replay(self.kind, self.traits.unordered))

    def declare_buffer(self) -> None:
        self.buffers = True
        self.declare(on_demand=False)

    def copy(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__ = self.__dict__.copy()
        return twin

    def walk(self) -> Iterator[Node]:
        """Every node of the tree, each after its inputs."""
        for source in self.inputs:
            yield from source.walk()
        yield self

    def signature(self, needs: Needs = CONSUMER_NEEDS) -> list[str]:
        """The descriptions of this stage and all before it."""
        upstream = self.needs_of_input(needs) if self.inputs else needs
        lines = [line for source in self.inputs for line in source.signature(upstream)]
        return [*lines, line] if (line := self.describe(needs)) else lines


def describe(kind: str, settings: dict[str, Any]) -> str:
    return f"{kind}({', '.join([f'{key}={value!r}' for key, value in settings.items()])})"


def cannot_replay(stage: str, reason: str) -> str:
    return f"{stage} resumes by reading its input again, but {reason}"


def seeds_of(node: Node) -> list[Seed]:
    return list(dict.fromkeys(each.seed for each in node.walk() if each.seed is not None))


def require_resumable(unresumable: str) -> None:
    if unresumable:
        raise StateError(f"this pipeline cannot be resumed: {unresumable}")


class Plan:
    """The part of `Pipeline` that stages know, so that a user's function can return one."""

    __slots__ = ("_node",)

    def __init__(self, node: Node) -> None:
        self._node = node


class Passing(Node):
    """A stage that changes neither the order nor the state, so a checkpoint does not name it."""

    servable = True

    def __init__(self, source: Node) -> None:
        super().__init__(source)
        self.length = self.measure()

    def measure(self) -> float | None:
        return self.source.length

    def describe(self, needs: Needs = Node.needs) -> str:
        return ""

    def hand_over(self, states: list[State], change: Change) -> State:
        return handover.convert(self.source, states, change)


def found_length(root: Node, *, afresh: bool = False) -> float | None:
    """The length, after the sources that need to have read their indexes. It may block for long.

    With `afresh`, those that have read theirs before look at their files again.
    """
    if root.traits.in_blocks and (afresh or measured(root) is None):
        for node in dict.fromkeys(root.walk()):
            if afresh or node.measure() is None:
                node.find_length()
    return measured(root)


def measured(root: Node) -> float | None:
    """The length by the indexes as they were last read, in any run. It does no I/O."""
    if root.traits.in_blocks:
        for node in root.walk():
            node.length = node.measure()
    return root.length


def known_lengths(nodes: Sequence[Node]) -> list[float] | None:
    lengths = [node.length for node in nodes if node.length is not None]
    return lengths if len(lengths) == len(nodes) else None
