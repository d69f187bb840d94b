"""The Loader: its epochs and its state. Each trainer's ways are in the module of its name."""

import logging
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import repeat
from typing import Any, Literal, Self

import torch

from asyncpipe.core import checks
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError, PipelineError, StateError
from asyncpipe.core.node import ENDLESS
from asyncpipe.pipeline import Pipeline
from asyncpipe.run import Run
from asyncpipe.torch import accelerate, lightning, transformers
from asyncpipe.torch.exchange import Exchange, Message, rank_and_count
from asyncpipe.torch.held import Held
from asyncpipe.torch.lengths import Lengths
from asyncpipe.torch.position import Position, distinct, read_position
from asyncpipe.torch.progress import Progress
from asyncpipe.torch.steps import (
    InStep,
    Step,
    Steps,
    alone,
    marking_last,
    own_states,
    to_tensors,
)
from asyncpipe.torch.terms import Terms, check_shard

logger = logging.getLogger("asyncpipe")


class Loader(torch.utils.data.IterableDataset[Any]):
    """Yields the pipeline's elements with their arrays as tensors, which share their memory.

        loader = Loader(pipe, uneven="stop")
        for epoch in range(loader.epoch, 10):
            loader.set_epoch(epoch)
            for images, labels in loader: ...

    It can also be returned from Lightning's `train_dataloader`, or given to `accelerator.prepare`,
    to `asyncpipe.trainers.Trainer` and to torch.distributed.checkpoint.

    `length` is what `len` says, for a pipeline that does not know its own.
    Under torch.distributed, `uneven` says what happens when one rank runs out first. With "stop",
    for training, all ranks end the epoch there. With "keep", for validation, each delivers all that
    it has. `group` is the ranks that stop together, if not all; it must take CPU tensors.

    Under a trainer, a pipeline without this rank's `shard` raises `ArgumentError`, unless `sharded`
    says that the ranks' data is divided in another way.
    """

    # A DataLoader's attributes, which Lightning and Accelerate's `skip_first_batches` read.
    batch_size = batch_sampler = prefetch_factor = None
    drop_last = False

    def __init__(
        self,
        pipe: Pipeline[Any],
        length: int | None = None,
        *,
        uneven: Literal["stop", "keep"] | None = None,
        group: Any = None,
        sharded: bool = False,
    ) -> None:
        if not isinstance(pipe, Pipeline):
            raise ArgumentTypeError(
                f"Loader takes a Pipeline, not {type(pipe).__name__}: "
                "try Loader(asyncpipe.from_iterable(dataset).shuffle().batch(32))"
            )
        self._pipe = pipe
        self._length = None if length is None else checks.integer("length", length, 0)
        self._uneven = checks.choice("uneven", uneven, "stop", "keep", None)
        self._group = group
        self._sharded = checks.flag("sharded", sharded)
        self._epoch = 0
        self._start: Position | None = None  # Of the next pass, if it was set or loaded.
        self._is_loaded = False
        self._latest: Progress | None = None
        self._prepared: accelerate.Prepared | None = None
        self._exchange: Exchange | None = None  # Once the ranks have met.
        self._lengths = self._new_lengths()
        self._counted_after: Progress | None = None  # The pass since which `len` has looked.
        self._planned: int | None = None  # The length by which a trainer last planned its epochs.
        self._takes_steps_together()

    def __getstate__(self) -> dict[str, Any]:
        of_this_process = dict.fromkeys(["_latest", "_counted_after", "_prepared", "_exchange"])
        return vars(self) | of_this_process | {"_lengths": self._new_lengths()}

    def _new_lengths(self) -> Lengths:
        return Lengths(self._pipe._node, self._length, takes_least=self._uneven == "stop")

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        # `accelerator.prepare` asks `isinstance(loader, DataLoader)`, and nothing else.
        accelerate.notice_prepare(self)
        return type(self)

    @property
    def sampler(self) -> Self:
        """The Loader itself, for loops that were written for a `DistributedSampler`.

        Its `set_epoch` is therefore the Loader's:

            loader.sampler.set_epoch(epoch)
        """
        return self

    @property
    def dataset(self) -> Self:
        """Only for Accelerate's `skip_first_batches`. Any other caller gets `AttributeError`.

        That function raises `ArgumentError` once a position has been restored.

            rest = accelerator.skip_first_batches(loader, 100)
        """
        if (skipped := accelerate.batches_to_skip(self)) is None:
            raise AttributeError("a Loader has a pipeline, and no dataset")
        if skipped and self._is_loaded:
            raise ArgumentError(
                "the Loader's position has been restored, so skip_first_batches would lose "
                f"{skipped} batches: leave it out, and iterate the Loader itself"
            )
        return self

    def __len__(self) -> int:
        """How many elements a whole pass gives, or the Loader's `length`.

        With uneven="stop" it is the least of any rank, from the first `iter` on. Raises
        `TypeError` if it is not known.

            total_steps = epochs * len(loader)
        """
        if is_planning := transformers.is_counting_steps():
            self._meet()
        is_planning = is_planning or lightning.is_counting_steps()
        self._count_again(on_all_ranks=is_planning)
        length = self._known_length()
        if is_planning:
            self._planned = length
        if length is not None:
            return length
        raise TypeError(
            "this pipeline is endless, or has a length that only running it can tell: give the "
            "Loader a length=. A reader with index=True has a length, unless a later stage drops "
            "elements, as filter and on_error do"
        )

    def _count_again(self, *, on_all_ranks: bool) -> None:
        """Once after each pass, since files may have come or gone."""
        latest, has_met = self._latest, self._exchange is not None
        if latest is None or latest is self._counted_after or self._known_length() is None:
            return
        # One rank alone cannot ask the others. It hears from them with the next pass's first step.
        if on_all_ranks or (latest.is_closed and not has_met):
            self._lengths.own(afresh=True)
            self._counted_after = latest
            if has_met:
                self._meet(again=True)

    def _known_length(self) -> int | None:
        return self._lengths.steps()

    @property
    def epoch(self) -> int:
        """The epoch that was last set, restored or begun; 0 before any.

        Count from it, so that one loop serves a new job and a resumed one:

            for epoch in range(loader.epoch, 10): ...
        """
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Number the next pass, and only that one. Its random stages draw from that number.

        `epoch` counts from 0, and must be the same on all ranks. A state that was just loaded
        still applies if it is of that epoch, and is dropped if it is of an earlier one. One of a
        later epoch raises `StateError`, and an `epoch` below 0 raises `ArgumentError`.

            for epoch in range(loader.epoch, 10):
                loader.set_epoch(epoch)
                for batch in loader: ...
        """
        epoch = checks.integer("epoch", epoch, 0)
        accelerate.refuse_wrapping(self)
        # Lightning may call this after it has read a batch, so each pass asks it for the epoch.
        if not lightning.notice_epoch_start(self):
            self._number(epoch)

    def _number(self, epoch: int) -> None:
        latest = self._latest
        if self._start is None and epoch == self._epoch and latest and latest.was_only_a_look:
            self._start, self._is_loaded = latest.start, latest.start.begun
        if self._is_loaded and epoch < self._epoch:
            raise StateError(
                f"set_epoch({epoch}) would train again on what the loaded state, of epoch "
                f"{self._epoch}, has passed: count from it, with range(loader.epoch, epochs)"
            )
        if not self._is_loaded or epoch > self._epoch:
            known = self._start or (latest and latest.position())
            self._start = Position(epoch, known.states if known else ())
            self._epoch, self._is_loaded = epoch, False

    def state_dict(self) -> dict[str, Any]:
        """The position just past the last element that was received, as flat JSON.

        With uneven="stop" it is that of all ranks, the same on each, and it waits for none.
        Otherwise it is this rank's alone. It works before, during and after a pass. Raises
        `StateError` if the pipeline cannot be resumed from here, and the message says why.

            torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, path)
        """
        if self._start is None and self._latest is not None:
            position = self._latest.position()
        else:
            position = self._start = self._start or Position(self._epoch)
        if not position.states:
            with self._pipe.iterate(epoch=position.epoch) as unstarted:
                position = position._replace(states=own_states(unstarted.state_dict))
        if position.refusal and (position.begun or self._pipe._node.traits.unresumable):
            if not (self._prepared or lightning.is_fitting(self) or self._saves_unasked()):
                raise StateError(position.refusal)
            if position.begun and not position.ended:
                logger.warning("this checkpoint will not resume its epoch: %s", position.refusal)
        return position.stored()

    def _saves_unasked(self) -> bool:
        return self._latest is not None and self._latest.terms.saves_unasked

    def load_state_dict(self, state: dict[str, Any] | list[dict[str, Any]]) -> None:
        """Have the next pass give the rest of that epoch, on this or another number of ranks.

        `state` is what `state_dict` of a Loader or of a run gave, or a list of every rank's.
        Raises `StateError` if it is damaged or from another pipeline, and the Loader then stays
        as it was. A change in the files shows only when the pass reads them.

            loader.load_state_dict(torch.load(path)["loader"])
        """
        position = read_position(state)
        self._open(self._pipe, position, is_loaded=True).close()
        self._epoch, self._start, self._is_loaded = position.epoch, position, True
        lightning.align_counters(self, position, self._known_length())

    def _open(self, pipe: Pipeline[Any], start: Position | None, *, is_loaded: bool) -> Run[Any]:
        if start is None:
            try:
                return pipe.iterate()
            except PipelineError as error:
                error.add_note("asyncpipe: a Loader numbers a pass with set_epoch(epoch) before it")
                raise
        rank, ranks = rank_and_count()
        own = start.states[rank] if len(start.states) == ranks else None
        if not start.begun or start.ended:
            if is_loaded and isinstance(own, dict):
                # This restores the seeds that the saved run drew. Its order no longer matters.
                pipe.iterate(state=own | {"landmarks": []}).close()
            return pipe.iterate(epoch=start.epoch)
        if start.refusal:
            raise StateError(f"{start.refusal}. Resume from the end of an epoch instead")
        states: list[Any] = distinct(start.states)
        if isinstance(own, dict):
            try:
                return pipe.iterate(state=own)
            except StateError:
                if len(states) == 1:
                    raise
        elif None in start.states and not pipe._node.traits.shards:
            raise StateError(
                "this state has no position for this rank, since its Loader did not have "
                "uneven='stop'. Give each rank its own state, or the list of every rank's"
            )
        return pipe.iterate(state=states)

    def __iter__(self) -> Iterator[Any]:
        """One pass. It begins with the first `next`, so an `iter` that only probes reads nothing.

        Raises `PipelineError` in a DataLoader's worker. With uneven="stop" all ranks must iterate
        in step, and an error in the pipeline of one is raised on all.

            for images, labels in loader: ...
        """
        if torch.utils.data.get_worker_info() is not None:
            raise PipelineError(
                "each DataLoader worker would deliver every sample of this Loader. Iterate the "
                "Loader itself, and end its pipeline in prefetch(executor='process')"
            )
        accelerate.refuse_wrapping(self)
        lightning.restore_between_epochs(self)
        self._meet()
        return self._deliver()

    def _takes_steps_together(self) -> bool:
        if rank_and_count()[1] == 1:
            return False
        if self._uneven is None:
            raise ArgumentError(
                "under torch.distributed, say what happens when one rank runs out first: "
                "uneven='stop' for training, or uneven='keep' for validation"
            )
        return self._uneven == "stop" or self._prepared is not None

    def _meet(self, *, again: bool = False) -> None:
        """Agree on a length, since trainers count steps by it. All ranks must call this."""
        if not self._takes_steps_together():
            self._exchange, self._lengths.of_ranks = None, []
        elif again or self._exchange is None or self._exchange.get_group() is None:
            message = Message(length=self._lengths.to_send())
            self._exchange, self._counted_after = Exchange(self._group), self._latest
            self._lengths.of_ranks = self._exchange.send(lambda: message).receive().lengths

    def _check_shard(self, ranks: int, rank: int, spelling: str) -> None:
        if not self._sharded and self._group is None:
            check_shard(self._pipe._node, ranks, rank, spelling)

    def _deliver(self) -> Iterator[Any]:
        terms = lightning.terms_for(self) or transformers.terms_for(self) or Terms()
        if terms.needs_all and len(set(self._lengths.of_ranks)) > 1:
            raise _drops_samples()
        if terms.epoch is not None:
            self._number(terms.epoch)
        if self._prepared is not None:
            yield from self._deliver_prepared(self._prepared, terms)
            return
        progress = self._new_progress(terms)
        if self._exchange is not None or terms.reads_ahead:
            with closing(self._steps(progress)) as steps:
                for step, _ in steps:
                    yield step.element
            return
        # The run stands where the trainer does, so a step need not note anything.
        with self._running(progress) as run:
            progress.follow(partial(own_states, run.state_dict))
            for element in () if progress.start.ended else run:
                progress.steps += 1
                yield to_tensors(element)
                del element
        progress.end()

    def _deliver_prepared(self, prepared: accelerate.Prepared, terms: Terms) -> Iterator[Any]:
        """Loops that are written for Accelerate leave the epoch to the loader.

        They also expect a checkpoint that is taken after the loop to resume with the next epoch.
        """
        if self._start is None:
            is_used = self._latest is not None and not self._latest.was_only_a_look
            self._number(self._epoch + is_used)
        with closing(self._steps(self._new_progress(prepared.adapt(terms)))) as steps:
            yield from prepared.deliver(steps)
        if self._start is None:
            self._number(self._epoch + 1)

    def _new_progress(self, terms: Terms) -> Progress:
        return Progress(self._start or Position(self._epoch), terms, self._known_length())

    @contextmanager
    def _running(self, progress: Progress) -> Iterator[Run[Any]]:
        pipe = self._pipe
        if self._exchange is not None or progress.terms != Terms():  # Any trainer may read ahead.
            pipe = Pipeline(Held(pipe._node))
        run = self._open(pipe, self._start, is_loaded=self._is_loaded)
        self._epoch, self._start, self._is_loaded, self._latest = run.epoch, None, False, progress
        progress.begin(run.epoch, partial(own_states, run._lazy_state()))
        try:
            with run:
                yield run
        finally:
            progress.is_closed = True
            if progress.terms.ends_at_length and self._planned is not None:
                self._warn_of_growth(self._planned, progress)

    def _warn_of_growth(self, planned: int, progress: Progress) -> None:
        if progress.steps == planned and (length := self._known_length() or 0) > planned:
            logger.warning(
                "the trainer ended epoch %d after the %d batches that it had planned, but its "
                "files now have %d. Resume the job to plan again, or give Lightning "
                "reload_dataloaders_every_n_epochs=1",
                progress.start.epoch, planned, length,
            )  # fmt: skip

    def _steps(self, progress: Progress) -> Generator[tuple[Step, bool], None, None]:
        """A pass that reads ahead. Each step comes with whether it is known to be the last."""
        steps, terms = self._own_steps(progress), progress.terms
        if self._exchange is not None:
            on_uneven = partial(self._on_uneven, progress)
            in_step = InStep(
                self._exchange,
                lambda: progress.start.epoch,
                self._lengths,
                on_uneven,
                fills_in=terms.fills_in,
            )
            steps = in_step.steps(steps)
        with closing(steps):
            for marked in marking_last(steps) if terms.marks_last else zip(steps, repeat(False)):
                progress.advance(*marked)
                yield marked
        progress.end()

    def _own_steps(self, progress: Progress) -> Steps:
        """A generator, so that the other ranks hear of a failure to start as of any other."""
        with self._running(progress) as run:
            if not progress.start.ended:
                yield from alone(run)

    def _on_uneven(self, progress: Progress, rank: int, steps: int) -> None:
        if progress.terms.needs_all:
            raise _drops_samples()
        is_endless = self._pipe._node.length == ENDLESS
        if is_endless or not (progress.start.begun or steps):
            what = "has an input with no data" if is_endless else "has no data at all"
            raise PipelineError(
                f"rank {rank} {what}, so no rank can train. If there are more ranks than files or "
                "row groups, shard the samples instead, or write more files"
            )
        logger.warning(
            "epoch %d stops on all ranks after %d steps, because rank %d has run out; "
            "what the others have left is not delivered",
            self._epoch, progress.start.steps + steps, rank,
        )  # fmt: skip


def _drops_samples() -> ArgumentError:
    return ArgumentError(
        "with uneven='stop', validation would leave out what some ranks have more than others: "
        "pass Loader(..., uneven='keep')"
    )
