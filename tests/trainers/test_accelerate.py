import importlib.util
from pathlib import Path

import pytest

import asyncpipe as ap

torch = pytest.importorskip("torch")

from asyncpipe.torch import Loader  # noqa: E402
from tests.trainers import support  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs accelerate"),
]


def train(sized, save_at=None, save_after=None):
    from accelerate import Accelerator

    accelerator, model, counter = Accelerator(cpu=True), support.Model(), torch.nn.Module()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, support.training(sized))
    counter.register_buffer("step", torch.tensor(0))
    accelerator.register_for_checkpointing(counter)
    if Path("checkpoint").exists():
        accelerator.load_state("checkpoint")

    def save_and_die():
        accelerator.save_state("checkpoint")
        support.kill()

    for epoch in range(loader.epoch, support.EPOCHS):
        for batch in loader:
            accelerator.backward(model(**batch)["loss"])
            support.record(batch)
            counter.step += 1
            if counter.step.item() == save_at:
                save_and_die()
        if epoch == save_after:
            save_and_die()


@pytest.mark.parametrize("sized", [True, False], ids=["sized", "unsized"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_kills_give_the_unbroken_run(launch, ranks, sized):
    support.check_kills(launch, train, ranks, sized)


def test_resuming_on_another_number_of_ranks(launch):
    support.check_other_ranks(launch, train, 2, 1)


def gathers():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=100)
    model = accelerator.prepare(support.Model())

    def observe(loader):
        tensors, objects, syncs = [], [], []
        for batch in accelerator.prepare(loader):
            with accelerator.accumulate(model):
                syncs.append(accelerator.sync_gradients)
            tensors += support.ids(accelerator.gather_for_metrics(batch))
            objects += accelerator.gather_for_metrics(support.ids(batch))
            assert accelerator.gather(torch.tensor(1)).sum() == accelerator.num_processes
            assert len(accelerator.gather(batch["labels"])) >= len(batch["labels"])
        assert objects == tensors
        assert syncs == [False] * (len(syncs) - 1) + [True]
        return tensors

    for count in 1, 4, 5, 6, 7, 12:
        assert observe(support.validation(count, sized=count % 2)) == list(range(count))
        padded = ap.range(count).shard(*support.place(), remainder="pad")
        for uneven in "stop", "keep":
            loader = Loader(padded.map(support.example).batch(2), uneven=uneven)
            assert sorted(observe(loader)) == list(range(count))

    ranks, rank = support.place()
    lopsided = ap.range(2 + 5 * rank).map(lambda n: support.example(100 * rank + n)).batch(2)
    everything = [100 * other + n for other in range(ranks) for n in range(2 + 5 * other)]
    assert sorted(observe(Loader(lopsided, uneven="keep", sharded=True))) == everything


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_metrics_count_each_sample_once_and_the_last_batch_syncs(launch, ranks):
    launch(gathers, ranks)


def hand_overs():
    from accelerate import Accelerator, skip_first_batches

    accelerator = Accelerator(cpu=True)
    rank = accelerator.process_index
    expected, wrap = support.unbroken(True, 2, rank), torch.utils.data.DataLoader
    with pytest.raises(ap.ArgumentError, match=r"no shard.*accelerator.process_index"):
        accelerator.prepare(Loader(ap.range(8).batch(2), uneven="stop"))
    with pytest.raises(ap.ArgumentError, match=r"accelerator.prepare\(loader\)"):
        next(iter(accelerator.prepare(wrap(support.training(True)))))
    padded = ap.range(9).filter(bool).shard(2, rank, remainder="pad")
    with pytest.raises(ap.ArgumentError, match="remainder='pad'"):
        accelerator.prepare(Loader(padded.batch(2), uneven="keep"))

    loader = accelerator.prepare(support.training(True))
    assert len(loader) == 4
    assert support.ids(next(iter(loader))) == expected[0]  # A look does not use up the epoch.
    assert list(map(support.ids, loader)) == expected[:4]
    assert list(map(support.ids, skip_first_batches(loader, 1))) == expected[5:8]

    accelerator.register_for_checkpointing(loader)  # It is not needed, and does no harm.
    steps = iter(loader)
    next(steps), next(steps)
    accelerator.save_state("checkpoint")
    accelerator.wait_for_everyone()
    list(steps)
    accelerator.load_state("checkpoint")
    with pytest.raises(ap.ArgumentError, match="leave it out"):
        skip_first_batches(loader, 2)
    assert list(map(support.ids, loader)) == expected[10:]


def test_each_hand_over_is_right_or_refused(launch):
    launch(hand_overs, 2)
