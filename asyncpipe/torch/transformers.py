"""What a Loader must know of transformers' own Trainer, where `asyncpipe.trainers` is not used."""

from __future__ import annotations

from typing import TYPE_CHECKING

from asyncpipe.core.errors import ArgumentError
from asyncpipe.torch import accelerate
from asyncpipe.torch.callers import find_caller
from asyncpipe.torch.exchange import rank_and_count
from asyncpipe.torch.terms import Terms, require_stop

if TYPE_CHECKING:
    from asyncpipe.torch.loader import Loader

_PACKAGES = ("transformers",)
SPELLING = "shard(args.world_size, args.process_index)"


def is_counting_steps() -> bool:
    """Whether a Trainer is planning its epochs, which it does on every rank."""
    return find_caller(_PACKAGES, "Trainer.set_initial_training_values") is not None


def terms_for(loader: Loader) -> Terms | None:
    """None unless a Trainer has this loader from one of its `get_*_dataloader` methods."""
    caller = find_caller(_PACKAGES, "Trainer._run_epoch", "Trainer.evaluation_loop") or {}
    ranks = rank_and_count()[1]
    if caller.get("dataloader") is loader and loader._prepared is None and ranks > 1:
        raise ArgumentError(
            "transformers' Trainer needs equal batches on all ranks to evaluate. Use "
            "asyncpipe.trainers.Trainer(..., eval_dataset=loader), which counts each sample once"
        )
    given = caller.get("train_dataloader")
    # To resume, it puts the Loader inside a DataLoader that skips batches and takes no epoch.
    is_resuming = given is not loader and getattr(given, "dataset", None) is loader
    if not (given is loader or is_resuming):
        return None
    require_stop(loader._uneven, ranks)
    accelerate.check_shard(loader, caller["self"].accelerator, SPELLING)
    skips = caller["steps_trained_in_current_epoch"] if is_resuming else 0
    return Terms(caller["epoch"], ends_at_length=True, skips=skips)
