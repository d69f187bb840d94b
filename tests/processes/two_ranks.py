"""What test_torch.py runs on each of two ranks."""

import json
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from gloo_threads import gloo_threads

import asyncpipe as ap
from asyncpipe.torch import Loader

folder = Path(sys.argv[1])
dist.init_process_group("gloo")
rank = dist.get_rank()
of_the_default_group = gloo_threads()
five = ap.range(5).shard(2, rank)

with pytest.raises(ValueError, match="uneven='stop' for training"):
    Loader(five)

assert list(Loader(five, uneven="keep")) == [[0, 2, 4], [1, 3]][rank]

stopping = Loader(five, uneven="stop")
assert list(stopping) == [[0, 2], [1, 3]][rank]
# Rank 0 had read 4 when it was stopped, but the trainer never received it.
state = stopping.state_dict()
assert list(five.iterate(state=json.loads(state["states"])[rank])) == [[4], []][rank]
stopping.load_state_dict(state)
assert list(stopping) == []

if rank == 0:
    (folder / "only.txt").write_text("a\nb\n")
dist.barrier()
one_file = ap.list_files(f"{folder}/*.txt").shard(2, rank).interleave(ap.read_lines)
with pytest.raises(ap.PipelineError, match="more ranks than files"):
    next(iter(Loader(one_file, uneven="stop")))
assert list(Loader(one_file, uneven="keep")) == [["a", "b"], []][rank]

with pytest.raises([ap.PipelineError, ZeroDivisionError][rank], match=["rank 1", "zero"][rank]):
    list(Loader(five.map(lambda x: 1 / (x - 3)), uneven="stop"))

stopping.set_epoch(5 + rank)
with pytest.raises(ap.PipelineError, match="different epochs, 5 and 6"):
    list(stopping)

# The Loader's group ends with destroy_process_group, even if PyTorch keeps the default one.
world = dist.group.WORLD
stopping.set_epoch(0)
unfinished = iter(stopping)
next(unfinished)
dist.barrier()
dist.destroy_process_group()
assert gloo_threads() <= of_the_default_group
del world
(folder / f"passed-{rank}").touch()
