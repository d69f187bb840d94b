"""What `accelerator.prepare` does for a DataLoader, done for a Loader."""

from __future__ import annotations

import importlib
import json
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from asyncpipe.core.errors import ArgumentError
from asyncpipe.core.node import Node, Passing
from asyncpipe.stages.shard import Shard
from asyncpipe.torch.callers import find_caller
from asyncpipe.torch.steps import Step, rows_in
from asyncpipe.torch.terms import Terms

if TYPE_CHECKING:
    from asyncpipe.torch.loader import Loader

_PACKAGES = ("accelerate",)
_SPELLING = "shard(accelerator.num_processes, accelerator.process_index)"
_WRAPPERS = ("DataLoaderDispatcher.", "DataLoaderShard.", "IterableDatasetShard.")
_ONE_FOR_ONE = ("map", "random_map", "fetch", "decode_images", "to_tensors", "to_device")
# The state files that each Accelerator has been given, so that its loaders have one each.
_files: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()


def notice_prepare(loader: Loader) -> None:
    """Called when something asks for the loader's class, which is all that `prepare` does."""
    caller = find_caller(_PACKAGES, "Accelerator.prepare")
    if caller and any(each is loader for each in caller["args"]):
        accelerator, index = caller["self"], [*map(id, caller["args"])].index(id(loader))
        if loader._prepared is None or loader._prepared.accelerator is not accelerator:
            moves = (caller["device_placement"] or [None] * (index + 1))[index]
            moves = accelerator.device_placement if moves is None else moves
            attach(loader, accelerator, _SPELLING, accelerator.device if moves else None)
            if loader._uneven != "keep":
                _add_to_checkpoints(loader, accelerator)


def attach(loader: Loader, accelerator: Any, spelling: str, device: Any = None) -> Prepared:
    """All ranks must call this."""
    check_shard(loader, accelerator, spelling)
    loader._known_length()  # An indexed reader finds its length only when it is asked.
    prepared = loader._prepared = Prepared(loader, accelerator, device)
    loader._meet()
    if "gather_for_metrics" not in vars(accelerator):
        accelerator.gather_for_metrics = partial(_gather_for_metrics, accelerator)
        accelerator.gather = partial(_gather, accelerator)
    return prepared


def check_shard(loader: Loader, accelerator: Any, spelling: str) -> None:
    layout = accelerator.parallelism_config
    # Where ranks share a batch, as in tensor parallelism, the user has laid out the shards.
    if layout is None or layout.non_data_parallel_size == 1:
        loader._check_shard(accelerator.num_processes, accelerator.process_index, spelling)


def _add_to_checkpoints(loader: Loader, accelerator: Any) -> None:
    names = _files.setdefault(accelerator, [])
    names.append(name := f"asyncpipe_loader_{len(names)}.json")

    def save(models: Any, weights: Any, folder: str) -> None:
        on_each_node = accelerator.project_configuration.save_on_each_node
        if accelerator.is_local_main_process if on_each_node else accelerator.is_main_process:
            Path(folder, name).write_text(json.dumps(loader.state_dict()))

    def load(models: Any, folder: str) -> None:
        if Path(folder, name).exists():  # The job that saved may have had another loader.
            loader.load_state_dict(json.loads(Path(folder, name).read_text()))

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


def refuse_wrapping(loader: Loader) -> None:
    """Accelerate would shard the elements again, or deal out those of rank 0 alone."""
    caller = find_caller(_PACKAGES, *_WRAPPERS)
    dataset = caller and caller["self"].dataset
    if dataset is loader or getattr(dataset, "dataset", None) is loader:
        raise ArgumentError(
            "a Loader has its own batches and its own share of the data, and this DataLoader "
            "would divide them again. With transformers, give it to asyncpipe.trainers.Trainer, "
            "in place of Trainer. With Accelerate, call accelerator.prepare(loader)"
        )


def batches_to_skip(loader: Loader) -> int | None:
    """If the caller is `skip_first_batches`."""
    caller = find_caller(_PACKAGES, "skip_first_batches")
    return caller["num_batches"] if caller and caller["dataloader"] is loader else None


class Prepared:
    """Stands for the Loader in Accelerate's `GradientState`, which asks where the epoch ends."""

    remainder = 0  # Tells `gather_for_metrics` to trim nothing, since `_gather_for_metrics` has.

    def __init__(self, loader: Loader, accelerator: Any, device: Any) -> None:
        self.accelerator = accelerator
        self.end_of_dataloader = False
        self.rows: list[int] | None = None  # In each rank's latest batch; 0 for a filler.
        self.real_rows: list[int] = []  # The same, without what `shard` added as padding.
        self.samples = 0  # That all ranks have received in this pass.
        self.check: Callable[[Any], None] = lambda element: None
        self.keeps_all = loader._uneven == "keep"
        self._device = device
        self._padded = _padded_shard(loader._pipe._node, refuse=self.keeps_all)

    def adapt(self, terms: Terms) -> Terms:
        return terms._replace(marks_last=True, fills_in=self.keeps_all, saves_unasked=True)

    def deliver(self, steps: Iterator[tuple[Step, bool]]) -> Iterator[Any]:
        send_to_device = importlib.import_module("accelerate.utils").send_to_device
        gradients = self.accelerator.gradient_state
        gradients._add_dataloader(self)
        self.samples = 0
        try:
            for step, self.end_of_dataloader in steps:
                self.rows, self.real_rows = step.rows, step.rows or []
                if self.end_of_dataloader and self._padded:
                    self.real_rows = self._without_padding(self._padded)
                element = step.element
                self.check(element)
                self.samples += sum(self.real_rows) if step.rows else rows_in(element)
                yield element if self._device is None else send_to_device(element, self._device)
        finally:
            gradients._remove_dataloader(self)

    def _without_padding(self, shard: Shard) -> list[int]:
        """The last sample of each rank from the remainder on is a copy of another."""
        first = int(shard.source.length or 0) % shard.num_shards
        if not first or len(self.real_rows) != shard.num_shards:
            return self.real_rows
        return [rows - (rank >= first) for rank, rows in enumerate(self.real_rows)]


def _padded_shard(node: Node, *, refuse: bool) -> Shard | None:
    """The `shard(remainder="pad")` whose padding is known to end the last batch."""
    stage = node
    while len(stage.inputs) == 1 and not isinstance(stage, Shard) and _keeps_samples(stage):
        stage = stage.source
    padded = [each for each in node.walk() if isinstance(each, Shard) and each.remainder == "pad"]
    if padded == [stage] and node.length and not node.traits.unordered:
        return padded[0]
    if padded and refuse:
        raise ArgumentError(
            "validation would count the samples that remainder='pad' repeats: leave it out, "
            "since with uneven='keep' the ranks need not have equally many"
        )
    return None


def _keeps_samples(stage: Node) -> bool:
    if stage.kind in ("batch", "padded_batch"):
        return not stage.settings.get("drop_remainder")
    return isinstance(stage, Passing) or stage.kind in _ONE_FOR_ONE


def _active(accelerator: Any) -> Prepared | None:
    """The prepared Loader whose batch is being worked on, if it has other ranks."""
    active = accelerator.gradient_state.active_dataloader
    return active if isinstance(active, Prepared) and active.rows else None


def _gather(accelerator: Any, data: Any) -> Any:
    """`Accelerator.gather`, which would hang or crash on batches of different sizes."""
    active = _active(accelerator)
    if active is None or len(set(active.rows or ())) == 1:
        return type(accelerator).gather(accelerator, data)
    return _for_each_tensor(lambda tensor: torch.cat(_by_rank(accelerator, tensor)), data)


def _gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    """`Accelerator.gather_for_metrics`, with each sample once."""
    active = _active(accelerator)
    if active is None or (active.rows == active.real_rows and not active.keeps_all):
        return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)

    def of_tensor(tensor: torch.Tensor) -> torch.Tensor:
        parts = _by_rank(accelerator, tensor)
        return torch.cat(parts)[_real_rows(active, list(map(len, parts)), tensor.ndim > 0)]

    utils = importlib.import_module("accelerate.utils")
    try:
        utils.recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    if not use_gather_object:
        return _for_each_tensor(of_tensor, input_data)
    lists = utils.gather_object([list(input_data)])
    joined = [item for items in lists for item in items]
    return [joined[at] for at in _real_rows(active, list(map(len, lists)), True)]


def _for_each_tensor(fn: Callable[[torch.Tensor], torch.Tensor], data: Any) -> Any:
    utils = importlib.import_module("accelerate.utils")
    return utils.recursively_apply(fn, data, error_on_other_type=True)


def _by_rank(accelerator: Any, tensor: torch.Tensor) -> list[torch.Tensor]:
    """Each rank's tensor. Their first dimensions may differ."""
    gather = partial(type(accelerator).gather, accelerator)
    tensor = tensor if tensor.ndim else tensor[None]
    sizes = gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
    padding = tensor.new_zeros(max(sizes) - len(tensor), *tensor.shape[1:])
    parts = gather(torch.cat([tensor, padding])).tensor_split(len(sizes))
    return [part[:size] for part, size in zip(parts, sizes, strict=True)]


def _real_rows(active: Prepared, sizes: list[int], has_rows: bool) -> list[int]:
    """Which rows count, of the ranks' values laid end to end."""
    batches = list(zip(sizes, active.rows or (), active.real_rows, strict=True))
    is_by_sample = has_rows and all(size == rows for size, rows, _ in batches if rows)
    kept, start = [], 0
    for size, rows, real in batches:
        count = real if is_by_sample or not rows else size
        kept += [(row, start + row) for row in range(count)]
        start += size
    # `shard` deals the samples to the ranks in turn, so this is their order before it.
    return [at for _, at in (sorted(kept) if is_by_sample else kept)]
