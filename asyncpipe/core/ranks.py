"""The rule that comes with `shard`: all ranks must see the same sequence before it."""

from asyncpipe.core.context import Lineage
from asyncpipe.core.errors import ArgumentError
from asyncpipe.core.traits import Traits


def refuse_disagreement(traits: Traits) -> None:
    if reason := traits.disagreement:
        raise ArgumentError(
            f"before shard() every rank must see the same elements in the same order, but {reason}"
        )


def check_agreement(traits: Traits, lineage: Lineage) -> None:
    """For a pipeline, or a lane, that is about to be opened."""
    stage = traits.needs_epoch
    if lineage.before_shard:
        refuse_disagreement(traits)
        stage = stage or traits.varies
    if lineage.numbered:
        return
    if stage and not lineage.rounds:
        raise ArgumentError(
            f"{stage} comes before shard() and changes with the epoch, so all ranks must agree on "
            "the epoch. Number the passes with pipeline.iterate(epoch=n) or with repeat(), or keep "
            "one order with shuffle(reshuffle=False)"
        )
    if lineage.again and (stage := stage or traits.ignores_epoch):
        raise ArgumentError(
            f"this pass would repeat the last one: {stage} comes before shard(), so it follows "
            "only an epoch that all ranks are given. Number the passes with "
            "pipeline.iterate(epoch=n), or go on with one run of the repeat()"
        )
