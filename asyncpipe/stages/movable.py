"""Which pipelines `prefetch` can move to worker processes, and split among several.

A `why_not` names the stage that stands in the way and the way out, or else is empty.
"""

from concurrent.futures import Executor

from asyncpipe.core.node import Node
from asyncpipe.stages.batch import Batch
from asyncpipe.stages.concatenate import Concatenate
from asyncpipe.stages.repeat import Repeat


def would_move(root: Node) -> bool:
    """Whether a prefetch before any device stages could move the work, and none has yet."""
    while root.traits.device is not None and root.inputs:
        root = root.source
    return not root.traits.in_worker and not why_not_movable(root)


def why_not_movable(source: Node) -> str:
    for node in source.walk():
        if not node.inputs and node.traits.live:
            return (
                f"{node.name}, a live source, which exists only in this process. For an iterator, "
                "give from_iterable the generator function without calling it. For a queue or "
                "requests(), use prefetch() and give the slow maps executor='process'"
            )
        if node.traits.device is not None:
            return (
                f"{node.name}, since GPU arrays cannot cross between processes. Put that stage "
                "last, as in prefetch(executor='process').prefetch(device='cuda')"
            )
        if node.calls is not None and isinstance(node.calls.executor, Executor):
            return (
                f"{node.name}, whose Executor belongs to this process. Give it executor='thread' "
                "or 'process', or put it after the prefetch"
            )
        if node.immovable:
            return node.immovable
    return ""


def why_not_split(node: Node, turn: int = 1) -> str:
    """`turn` is how many of the node's outputs in a row are sure to be one worker's."""
    if node.indexed and node.traits.has_gaps:
        return (
            "a reader that skips damaged records, since the workers would fall out of step. Leave "
            "concurrency out, and give the slow maps executor='process' as well"
        )
    if node.indexed:
        return ""
    if not node.inputs:
        return (
            f"{node.name}, which is no indexed source (a range, a sequence, arrays, a file list "
            "or a reader with index=True). Leave concurrency out, and "
            "give the slow maps executor='process' as well"
        )
    for source in node.inputs:
        if reason := why_not_split(source, _turn_of_input(node, turn)):
            return reason
    if not node.splits:
        return (
            f"{node.name}. Workers take turns, so after the indexed source there can be only "
            "batches of a fixed size without a timeout, repeat, concatenate, enumerate, and maps "
            "that keep their order, skip no errors and have no rate. Put that stage after the "
            "prefetch, or leave concurrency out"
        )
    if node.calls is not None and turn % (node.calls.batch_size or 1):
        return (
            f"{node.name}, whose function would get other lists. Give it a batch_size that divides "
            "the size of the batch after it, with no repeat or concatenate in between"
        )
    return ""


def _turn_of_input(node: Node, turn: int) -> int:
    if isinstance(node, Repeat | Concatenate):  # An input may begin in the middle of a turn.
        return 1
    return turn * node.size if isinstance(node, Batch) else turn
