"""The one pass that turns the user's tree into the tree that runs.

Needs go upstream, from each stage to its inputs. On the way back, stages are fused, and some are
replaced by ones that give the same elements and states more quickly, or for a service.
"""

from asyncpipe.calls.node import Calling
from asyncpipe.core.node import Node
from asyncpipe.core.traits import CONSUMER_NEEDS, Needs
from asyncpipe.serving import variants
from asyncpipe.sources.arrays import FromArrays
from asyncpipe.stages.batch import Batch
from asyncpipe.stages.gather import Gather


def plan(node: Node, needs: Needs = CONSUMER_NEEDS, *, served: bool = False) -> Node:
    """The user's nodes stay as they are, since other pipelines may share them."""
    node = node.copy()
    node.needs = needs
    if node.inputs:
        upstream = node.needs_of_input(needs)
        node.inputs = tuple([plan(source, upstream, served=served) for source in node.inputs])
    if served:
        return variants.for_service(node)
    _fuse(node)
    return _quicker_batch(node) if isinstance(node, Batch) else node


def plan_service(node: Node) -> Node:
    variants.check_servable(node)
    root = plan(node, served=True)
    variants.connect(root)
    return root


def _fuse(node: Node) -> None:
    if node.starts_fusion:
        node.fusion = object(), 0
    elif isinstance(node, Calling) and node.is_plain and node.source.fusion:
        group, place = node.source.fusion
        node.fusion = group, place + 1


def _quicker_batch(batch: Batch) -> Node:
    source = batch.source
    if batch.collate is not None or not batch.size or batch.grouping.timeout is not None:
        return batch
    if source.indexed:
        origin = next(source.walk())
        return Gather(batch, origin) if isinstance(origin, FromArrays) and origin.gathers else batch
    batch.in_place = isinstance(source, Calling) and source.stacks
    return batch
