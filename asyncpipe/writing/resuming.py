"""Whether a pipeline may take up the job that a folder holds."""

import logging
from itertools import zip_longest

from asyncpipe.core.node import Node
from asyncpipe.sources.on_done import OnDone
from asyncpipe.sources.queue import FromQueue
from asyncpipe.writing.identity import Identity, hash_of_files, look_at_files
from asyncpipe.writing.journal import Journal

logger = logging.getLogger("asyncpipe")


def is_live(node: Node) -> bool:
    return any(each.traits.live for each in node.walk())


def goes_on_by_itself(node: Node) -> bool:
    """Whether its sources never give again what they have given, so that new parts just follow."""
    if isinstance(node, OnDone) and node.source.traits.may_be_live:
        return True
    return all(map(goes_on_by_itself, node.inputs)) if node.inputs else isinstance(node, FromQueue)


def warn_of_loss(node: Node, max_seconds: float | None) -> None:
    if is_live(node) and not goes_on_by_itself(node):
        logger.warning(
            "this write cannot be resumed if it is interrupted, since %s. For a generator that "
            "can start over, give from_iterable the function without calling it",
            node.traits.unresumable,
        )
    elif is_live(node) and max_seconds is None:
        logger.warning(
            "a live source cannot be resumed, so a kill loses the rows of the open part. "
            "max_seconds= bounds how long a part stays open"
        )


def check(node: Node, journal: Journal, identity: Identity) -> None:
    """Raises unless this is the same job. It blocks."""
    if (last := journal.last) is None:
        return
    for had, has in zip_longest(last.stages, node.signature(), fillvalue="nothing"):
        if had != has:
            raise journal.refusal(
                f"it holds another job's output, whose pipeline had {had} where this has {has}"
            )
    folder = journal.destination.location
    changed = identity.first_change(last.references or {})
    if not journal.is_finished:
        if (is_live(node) or last.state is None) and not goes_on_by_itself(node):
            raise journal.refusal(
                "it holds an unfinished job whose source has no position to return to, so going "
                "on could write rows twice"
            )
        if changed:  # As with a checkpoint, so that a fault can be mended half way.
            logger.warning("%s goes on, though %s has changed since its last part", folder, changed)
    elif changed:
        raise journal.refusal(f"it holds another job's output, since {changed} has changed")
    elif last.inputs and look_at_files(node, hash_of_files) not in (last.inputs, None):
        raise journal.refusal("its job is finished, but the input files have changed since")
    elif is_live(node):
        logger.warning("%s is finished already, so nothing is taken from the source", folder)
