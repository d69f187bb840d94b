"""transformers' `Trainer`, for Loaders. No other trainer needs an adapter."""

import json
from pathlib import Path
from typing import Any

from asyncpipe.core.errors import ArgumentError, ArgumentTypeError, require
from asyncpipe.pipeline import Pipeline
from asyncpipe.torch import Loader
from asyncpipe.torch.accelerate import attach
from asyncpipe.torch.position import read_position
from asyncpipe.torch.steps import rows_in
from asyncpipe.torch.terms import require_stop
from asyncpipe.torch.transformers import SPELLING

require("transformers", "transformers")

import transformers  # noqa: E402

__all__ = ["Trainer"]

_STATE_FILE = "asyncpipe_loader.json"


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` whose `train_dataset` and `eval_dataset` may be Loaders.

        train = Loader(examples.shard(args.world_size, args.process_index).batch(8), uneven="stop")
        Trainer(model, args, train_dataset=train).train(resume_from_checkpoint=True)

    A Loader's batches go to the model as they are, and each checkpoint holds its position. Other
    datasets are treated as usual. For another kind of trainer, inherit from both, this one first:
    `class Mine(asyncpipe.trainers.Trainer, Seq2SeqTrainer)`.

    Raises `ArgumentError` for a Loader without this rank's `shard` or without batches, and for a
    `data_collator` that nothing would use.
    """

    _has_position = False  # The checkpoint that is being resumed had the Loader's.
    _loss_rows: int | None = None  # The samples behind the loss that is about to be gathered.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        evaluated = self.eval_dataset
        datasets = [*(evaluated.values() if isinstance(evaluated, dict) else [evaluated])]
        are_ours = [_is_loader(x) for x in (self.train_dataset, *datasets) if x is not None]
        if kwargs.get("data_collator") is not None and are_ours and all(are_ours):
            raise ArgumentError(
                "a Loader makes its own batches, so data_collator would not be used: "
                "move it into the pipeline, as batch(size, collate=data_collator)"
            )

    def get_train_dataloader(self) -> Any:
        loader: Any = self.train_dataset
        if not _is_loader(loader):
            return super().get_train_dataloader()
        require_stop(loader._uneven, self.args.world_size)
        return self._attached(loader)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        loader: Any = self.eval_dataset
        if eval_dataset is not None:
            loader = loader[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        if not _is_loader(loader):
            return super().get_eval_dataloader(eval_dataset)
        return self._attached_for_evaluation(loader)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not _is_loader(test_dataset):
            return super().get_test_dataloader(test_dataset)
        return self._attached_for_evaluation(test_dataset)

    def _attached(self, loader: Loader) -> Loader:
        attach(loader, self.accelerator, SPELLING).check = self._check_is_batch
        return loader

    def _attached_for_evaluation(self, loader: Loader) -> Loader:
        """A twin, so that the training Loader can be evaluated too, whole and without moving."""
        pipe, length, group = loader._pipe, loader._length, loader._group
        twin = Loader(pipe, length, uneven="keep", group=group, sharded=loader._sharded)
        return self._attached(twin)

    def _check_is_batch(self, element: Any) -> None:
        name = getattr(self.model, "main_input_name", None)
        if not hasattr(element, "keys") or getattr(element.get(name), "ndim", None) == 1:
            raise ArgumentError(
                "the Trainer passes each element of a Loader to the model, so it must be a batch, "
                "as a dict of the model's arguments: end the pipeline in batch() or padded_batch()"
            )

    def _save_rng_state(self, output_dir: str) -> None:
        # This runs before the Trainer's own state is written, and before an upload begins.
        super()._save_rng_state(output_dir)
        if isinstance(self.train_dataset, Loader) and self.args.should_save:
            Path(output_dir, _STATE_FILE).write_text(json.dumps(self.train_dataset.state_dict()))

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        """The epoch to begin with, and its batches that are done. The Trainer would guess those."""
        guess = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
        )
        loader, saved = self.train_dataset, Path(resume_from_checkpoint or "", _STATE_FILE)
        is_wanted = resume_from_checkpoint is not None and not self.args.ignore_data_skip
        self._has_position = is_wanted and isinstance(loader, Loader) and saved.exists()
        if not (self._has_position and isinstance(loader, Loader)):
            return guess
        loader.load_state_dict(state := json.loads(saved.read_text()))
        position = read_position(state)
        if position.ended:
            return position.epoch + 1, 0
        steps = position.steps_out_of(loader._known_length())
        return position.epoch, steps - steps % self.args.gradient_accumulation_steps

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._has_position:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = dataloader._prepared if _is_loader(dataloader) else None
        if prepared is None:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self.gather_function = self._gather
        output = super().evaluation_loop(dataloader, *args, **kwargs)
        return output._replace(num_samples=prepared.samples)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = super().prediction_step(model, inputs, *args, **kwargs)
        self._loss_rows = None if outputs[0] is None else rows_in(inputs)
        return outputs

    def _gather(self, data: Any) -> Any:
        # The loss is gathered first. The Trainer has repeated it by its own idea of the batch size.
        if self._loss_rows is not None:
            data, self._loss_rows = data[:1].repeat(self._loss_rows), None
        return self.accelerator.gather_for_metrics(data, self.args.eval_use_gather_object)


def _is_loader(dataset: Any) -> bool:
    if isinstance(dataset, Pipeline):
        raise ArgumentTypeError(
            "give the Trainer a Loader of batches, not a Pipeline: "
            "asyncpipe.torch.Loader(pipe.batch(size), uneven='stop')"
        )
    return isinstance(dataset, Loader)
