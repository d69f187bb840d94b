"""What a Loader must know of Lightning's loops."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from asyncpipe.core.errors import ArgumentError, StateError
from asyncpipe.torch.callers import find_caller
from asyncpipe.torch.position import Position, read_position
from asyncpipe.torch.terms import Terms, require_stop

if TYPE_CHECKING:
    from asyncpipe.torch.loader import Loader

logger = logging.getLogger("asyncpipe")

_PACKAGES = ("lightning", "pytorch_lightning")
_SPELLING = "shard(trainer.world_size, trainer.global_rank), inside the *_dataloader hook"


def _calling_loop(*classes: str) -> tuple[Any, list[Any]]:
    """The nearest of these loops among the callers, and its loaders."""
    caller = find_caller(_PACKAGES, *classes)
    loop = caller["self"] if caller else None
    combined = getattr(loop, "_combined_loader", None)
    return loop, [] if combined is None else combined.flattened


def _fit_loop(loader: Loader) -> Any:
    """The calling loop, if it trains on this loader."""
    loop, loaders = _calling_loop("_FitLoop.")
    return loop if any(each is loader for each in loaders) else None


def is_fitting(loader: Loader) -> bool:
    return _fit_loop(loader) is not None


def is_counting_steps() -> bool:
    """Whether a loop is setting up its loaders, which it does on every rank."""
    return find_caller(_PACKAGES, "_FitLoop.setup_data", "_EvaluationLoop.setup_data") is not None


def restore_between_epochs(loader: Loader) -> None:
    """Load the state that Lightning passes over if it takes its checkpoint for an epoch's end.

    That state has the seeds that were drawn. And the epoch may only have been cut short, as by
    `max_steps` or `max_time`, in which case it goes on.
    """
    loop = _fit_loop(loader)
    if loop is None or loop.restarting or not loop._combined_loader_states_to_load:
        return
    states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
    stateful = [each for each in loop._combined_loader.flattened if hasattr(each, "state_dict")]
    if len(stateful) != len(states):  # The job that saved had other loaders.
        return
    ours = [pair for pair in zip(stateful, states, strict=True) if type(pair[0]) is type(loader)]
    is_cut_short = False
    try:
        is_cut_short = any(_was_cut_short(loop, read_position(state)) for _, state in ours)
        for each, state in ours:
            each.load_state_dict(state)
    except StateError as error:  # Between epochs, a job may well change its data.
        if is_cut_short:
            logger.warning("the next epoch begins, since the last cannot be finished: %s", error)
        return
    if is_cut_short:
        _reopen_epoch(loop)
        loop.restarting, loop._combined_loader_states_to_load = True, states
        loop._load_combined_loader_states()


def _was_cut_short(loop: Any, position: Position) -> bool:
    """For a checkpoint in which Lightning counts the epoch as finished."""
    batches = loop.epoch_loop.batch_progress
    was_ended_by_hook = batches.current.started < batches.current.ready  # One returned -1.
    if batches.is_last_batch or was_ended_by_hook or position.ended or not position.begun:
        return False
    return bool(position.epoch == loop.epoch_progress.current.processed - 1)


def _reopen_epoch(loop: Any) -> None:
    for counter in loop.epoch_progress.current, loop.epoch_progress.total:
        counter.completed = counter.processed = counter.processed - 1


def notice_epoch_start(loader: Loader) -> bool:
    """Whether it is Lightning that sets the epoch of its training loader."""
    if (loop := _fit_loop(loader)) is None:
        return False
    epochs = loop.epoch_progress
    # Resumed from an epoch's last step, it goes on to the next without counting that as started.
    # Its later checkpoints would then pass for ends of epochs, whose loaders it does not restore.
    if loop.restarted_mid_epoch and epochs.current.started == epochs.current.processed:
        epochs.increment_ready()
        epochs.increment_started()
    return True


def terms_for(loader: Loader) -> Terms | None:
    """None unless one of Lightning's loops is asking for the first element."""
    loop, loaders = _calling_loop("_FitLoop.", "_EvaluationLoop.", "_PredictionLoop.")
    is_training = hasattr(loop, "epoch_loop")
    if is_training and any(getattr(each, "dataset", None) is loader for each in loaders):
        raise ArgumentError(
            "Lightning cannot save the position of a Loader that is inside a DataLoader: "
            "return the Loader itself from train_dataloader(), with batch() in its pipeline"
        )
    if not any(each is loader for each in loaders):
        return None
    if replicas := loop.trainer.distributed_sampler_kwargs:
        loader._check_shard(replicas["num_replicas"], replicas["rank"], _SPELLING)
    if not is_training:
        return Terms(needs_all=True)
    require_stop(loader._uneven, loop.trainer.world_size)
    # Without a length, Lightning learns which batch is the last by fetching the next.
    fetcher = loop._data_fetcher
    reads_ahead = fetcher.length is None and getattr(fetcher, "prefetch_batches", 0) > 0
    return Terms(_epoch(loop), reads_ahead, ends_at_length=True, saves_unasked=True)


def _epoch(loop: Any) -> int:
    """The epoch that the loop is in, or will be in once it has looked at its checkpoint."""
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    saved_in_last_step = (
        loop.restarting
        and epochs.started > epochs.processed
        and batches.is_last_batch
        and batches.total.completed < batches.total.processed
    )
    return int(epochs.processed + saved_in_last_step)


def align_counters(loader: Loader, position: Position, length: int | None) -> None:
    """Bring the counters that Lightning has restored in line with the position that is loaded.

    It counts an epoch's batches up to the length, so a count that is too high loses data.
    """
    if (loop := _fit_loop(loader)) is None or not loop.restarting:
        return
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    if epochs.current.started == epochs.current.processed:  # It thinks that it is between epochs.
        if not _was_cut_short(loop, position):
            batches.reset_on_run()  # With max_steps, it would go on with the last epoch's count.
            return
        _reopen_epoch(loop)
    if (steps := position.steps_out_of(length)) != position.steps:  # Other ranks, another length.
        counter, steps = batches.current, min(steps, batches.current.ready)
        surplus = counter.ready - steps
        for name in "ready", "started", "processed", "completed":
            setattr(counter, name, max(0, getattr(counter, name) - surplus))
