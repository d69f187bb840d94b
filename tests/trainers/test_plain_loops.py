"""Loops of one's own under torchrun, saved by rank 0 alone or with torch.distributed.checkpoint."""

import json
from pathlib import Path

import numpy as np
import pytest

import asyncpipe as ap

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402

from asyncpipe.torch import Loader  # noqa: E402
from tests.trainers import support  # noqa: E402

pytestmark = pytest.mark.slow


def train(sized, save_at=None, save_after=None, with_dcp=False):
    import torch.distributed.checkpoint as dcp

    ranks, rank = support.place()
    model = support.Model()
    if ranks > 1:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    loader, checkpoint = support.training(sized), Path("checkpoint")
    state = {"loader": loader, "step": 0}
    if checkpoint.exists() and with_dcp:
        dcp.load(state, checkpoint_id=checkpoint)
    elif checkpoint.exists():
        state["step"], position = json.loads(checkpoint.read_text())
        loader.load_state_dict(position)

    def save_and_die():
        if with_dcp:
            dcp.save(state, checkpoint_id=checkpoint)
        elif rank == 0:
            checkpoint.write_text(json.dumps([state["step"], loader.state_dict()]))
        support.kill()

    for epoch in range(loader.epoch, support.EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            model(**batch)["loss"].backward()
            support.record(batch)
            state["step"] += 1
            if state["step"] == save_at:
                save_and_die()
        if epoch == save_after:
            save_and_die()


@pytest.mark.parametrize("with_dcp", [False, True], ids=["rank_0", "dcp"])
@pytest.mark.parametrize("sized", [True, False], ids=["sized", "unsized"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_kills_give_the_unbroken_run(launch, ranks, sized, with_dcp):
    support.check_kills(launch, train, ranks, sized, with_dcp=with_dcp)


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1), (2, 3)])
def test_resuming_on_another_number_of_ranks(launch, before, after):
    support.check_other_ranks(launch, train, before, after)


def states_of_two_ranks():
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    def gathered(value):
        values = [None, None]
        dist.all_gather_object(values, value)
        return values

    def after_two(make, **options):
        loader = Loader(make(), **options)
        loader.set_epoch(0)
        steps = iter(loader)
        next(steps), next(steps)
        return loader.state_dict(), list(steps)

    def resumed(make, state, **options):
        loader = Loader(make(), **options)
        loader.load_state_dict(state)
        return list(loader)

    def sampled():  # Nothing in the pipeline says which rank it is.
        return ap.from_iterable(torch.utils.data.DistributedSampler(range(20), 2, rank))

    def drawn():  # Each rank draws a seed of its own.
        return ap.range(40).shard(2, rank).shuffle()

    def wide():  # Its state is larger than the first messages between the ranks.
        return ap.zip(*[ap.range(9).shard(2, rank, remainder="drop")] * 40)

    for make in sampled, drawn, wide:
        state, rest = after_two(make, uneven="stop")
        assert gathered(state) == [state, state]
        assert resumed(make, state, uneven="stop") == rest
        assert resumed(make, gathered(state), uneven="stop") == rest

        state, rest = after_two(make, uneven="keep")
        assert resumed(make, state, uneven="keep") == rest
        assert resumed(make, gathered(state), uneven="keep") == rest
        with pytest.raises(ap.StateError, match="its own state"):
            resumed(make, gathered(state)[1 - rank], uneven="keep")

    group = dist.new_group(backend="gloo")
    state, rest = after_two(drawn, uneven="stop", group=group)
    assert resumed(drawn, gathered(state)[0], uneven="stop", group=group) == rest

    first = Loader(drawn(), uneven="stop")
    list(first)
    first.set_epoch(1)
    assert resumed(drawn, gathered(first.state_dict())[0], uneven="stop") == list(first)

    def reusing():
        buffer = np.zeros(1)
        for buffer[0] in range(20):
            yield buffer

    with torch.inference_mode():
        assert [x.item() for x in Loader(ap.from_iterable(reusing), uneven="stop")] == [*range(20)]

    uneven = Loader(ap.range(5).shard(2, rank), uneven="stop")
    iter(uneven)
    assert len(uneven) == 2

    small = ap.from_iterable([0] * (1 - rank)).filter(lambda number: True)
    starved = ap.mix([ap.range(10).shard(2, rank).repeat(), small.repeat()], seed=0)
    with pytest.raises(ap.PipelineError, match="rank 1 has"):
        list(Loader(starved, uneven="stop"))


def test_the_states_of_two_ranks(launch):
    launch(states_of_two_ranks, 2)


def follows_its_files():
    ranks, rank = support.place()
    if ranks > 1:
        dist.init_process_group("gloo")
    (folder := Path(f"files-{rank}")).mkdir()
    rows = ap.read_lines(folder, index=f"index-{rank}").shard(ranks, rank)
    loader = Loader(rows, uneven="stop")
    for epoch in range(3):
        (folder / f"{epoch}.txt").write_text("a\nb\nc\nd\n")
        steps = 4 * (epoch + 1) // ranks
        assert ranks > 1 or len(loader) == steps
        assert [len(loader) for _ in loader] == [steps] * steps


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_length_follows_the_files(launch, ranks):
    launch(follows_its_files, ranks)
