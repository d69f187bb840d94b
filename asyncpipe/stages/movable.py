"""Which pipelines `prefetch` can move to worker processes, and split among several.

A `why_not` names the stage that stands in the way and the way out, or else is empty.
"""

from concurrent.futures import Executor

from asyncpipe.core.node import Node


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


def why_not_split(node: Node) -> str:
    if node.indexed:
        return ""
    if not node.inputs:
        return (
            f"{node.name}, which is no indexed source (a range, a sequence, arrays or a file "
            "list). Leave concurrency out, and give the slow maps executor='process' as well"
        )
    reasons = list(filter(None, map(why_not_split, node.inputs)))
    if reasons or node.splits:
        return reasons[0] if reasons else ""
    return (
        f"{node.name}. Workers take turns, so after the indexed source there can be only batches "
        "of a fixed size without a timeout, repeat, concatenate, enumerate, and maps that keep "
        "their order, skip no errors and have no rate. Put that stage after the prefetch, or leave "
        "concurrency out"
    )
