"""The one pass that turns the user's tree into the tree that runs.

Needs go upstream, from each stage to its inputs. On the way back, stages are fused, or replaced by
their variants for a service.
"""

from asyncpipe.calls.node import Calling
from asyncpipe.core.node import Node
from asyncpipe.core.traits import CONSUMER_NEEDS, Needs
from asyncpipe.stages.batch import Batch


def plan(node: Node, needs: Needs = CONSUMER_NEEDS, *, served: bool = False) -> Node:
    """The user's nodes stay as they are, since other pipelines may share them."""
    node = node.copy()
    node.needs = needs
    if node.inputs:
        upstream = node.needs_of_input(needs)
        if node.takes_back:
            upstream = upstream._replace(consumer=node.copy())
            upstream.consumer.inputs = ()
        node.inputs = tuple([plan(source, upstream, served=served) for source in node.inputs])
    if served:
        from asyncpipe.serving import variants

        return variants.for_service(node)
    _fuse(node)
    if isinstance(node, Batch):
        node.in_place = isinstance(node.source, Calling) and node.source.stacks
    return node


def plan_service(node: Node) -> Node:
    from asyncpipe.serving import variants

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
