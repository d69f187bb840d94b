"""Which epoch a pass is, and which seeds it uses."""

import threading
from collections.abc import Mapping
from typing import Any

from asyncpipe.core.context import Lineage
from asyncpipe.core.node import Node, seeds_of
from asyncpipe.core.ranks import check_agreement
from asyncpipe.core.stopping import Status

_counting = threading.Lock()


def count_pass(node: Node, epoch: int | None, saved: Mapping[str, Any] | None) -> Lineage:
    """Unless it is given, the epoch is the highest that any of the random stages has reached."""
    seeds = seeds_of(node)
    numbered = saved["numbered"] if saved else epoch is not None
    again = saved is None and any(seed.used for seed in seeds)
    check_agreement(node.traits, Lineage(numbered=numbered, again=again))
    with _counting:
        if saved:
            epoch = saved["epoch"]
        if epoch is None:
            counters = [seed for seed in seeds if seed.counts] or [node.passes]
            epoch = max(counter.next_epoch for counter in counters)
        for counter in *seeds, node.passes:
            counter.next_epoch = epoch + 1
    return Lineage(epoch, numbered, again, dealt=saved["dealt"] if saved else 0)


def note_use(node: Node, lineage: Lineage, status: Status) -> None:
    """The pass has given more than a first look, so another that ranks cannot number is refused."""
    if (node.traits.repeats or status.repeats) and not lineage.numbered:
        for seed in seeds_of(node):
            seed.used = True
