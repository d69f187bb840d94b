import importlib.util
import itertools
import tempfile
from functools import partial
from pathlib import Path

import pytest

import asyncpipe as ap

torch = pytest.importorskip("torch")

from asyncpipe.torch import Loader  # noqa: E402
from tests.trainers import support  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs lightning"),
]


def make_module(make_training=None, make_validation=None):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.trained, self.validated = support.Model(), [], []

        def train_dataloader(self):
            return make_training()

        def training_step(self, batch, index):
            support.record(batch)
            self.trained.append(support.ids(batch))
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-4)

        if make_validation:

            def val_dataloader(self):
                return make_validation()

            def validation_step(self, batch, index):
                self.validated += support.ids(batch)
                self.log("id", batch["input_ids"][:, 0].float().mean(), sync_dist=True)

    return Module()


def make_trainer(**options):
    import lightning

    ranks = support.place()[0]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        **{"max_epochs": support.EPOCHS, "enable_checkpointing": False} | quiet | options,
    )


def saving(save):
    """A callback that calls `save(trainer, hook)` wherever a checkpoint may be taken."""
    import lightning

    class Saver(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            save(trainer, "batch")

        def on_validation_end(self, trainer, *_):
            if not trainer.sanity_checking:
                save(trainer, "validation")

        def on_train_epoch_end(self, trainer, *_):
            save(trainer, "epoch")

    return Saver()


def train(sized, save_at=None, save_after=None):
    def save(trainer, hook):
        is_due = {
            "batch": trainer.global_step == save_at,
            "epoch": trainer.current_epoch == save_after,
        }
        if is_due.get(hook):
            trainer.save_checkpoint("last.ckpt")
            support.kill()

    module = make_module(lambda: support.training(sized), support.validation)
    resumed = "last.ckpt" if Path("last.ckpt").exists() else None
    make_trainer(callbacks=[saving(save)]).fit(module, ckpt_path=resumed)


@pytest.mark.parametrize("sized", [True, False], ids=["sized", "unsized"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_kills_give_the_unbroken_run(launch, ranks, sized):
    support.check_kills(launch, train, ranks, sized)


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1)])
def test_resuming_on_another_number_of_ranks(launch, before, after):
    support.check_other_ranks(launch, train, before, after)


def resume_from_everywhere(sized, validates, options):
    expected, saved, wrong = support.unbroken(sized, 1, 0), {}, {}

    def fit(checkpoint=None, callbacks=()):
        module = make_module(lambda: support.training(sized), validates and support.validation)
        make_trainer(callbacks=list(callbacks), **options).fit(module, ckpt_path=checkpoint)
        return module.trained

    def save(trainer, hook):
        step = trainer.global_step
        if step <= 2 * support.steps_an_epoch(1) and step % support.steps_an_epoch(1) in (0, 1, 4):
            trainer.save_checkpoint(name := f"{hook}-{step}.ckpt")
            saved[name] = step

    assert fit(callbacks=[saving(save)]) == expected
    for name, step in saved.items():
        if (trained := fit(name)) != expected[step:]:
            wrong[name] = [
                expected.index(batch) if batch in expected else batch for batch in trained
            ]
    assert not wrong, wrong


@pytest.mark.parametrize("sized", [True, False], ids=["sized", "unsized"])
@pytest.mark.parametrize(
    ("validates", "options"),
    [
        (False, {}),
        (True, {}),
        (True, {"val_check_interval": 4}),
        (False, {"reload_dataloaders_every_n_epochs": 1}),
        (False, {"max_steps": 27, "max_epochs": -1}),
        (True, {"max_steps": 27, "max_epochs": -1}),
    ],
    ids=str,
)
def test_every_kind_of_checkpoint(launch, sized, validates, options):
    launch(resume_from_everywhere, 1, sized=sized, validates=validates, options=options)


def saves_after_fit_and_without_a_state():
    for sized, steps in itertools.product([True, False], [4, 9]):
        first, rest = (make_module(partial(support.training, sized)) for _ in range(2))
        (trainer := make_trainer(max_steps=steps)).fit(first)
        trainer.save_checkpoint("after.ckpt")
        make_trainer(max_steps=27).fit(rest, ckpt_path="after.ckpt")
        assert first.trained + rest.trained == support.unbroken(sized, 1, 0), (sized, steps)

    def unordered():
        numbers = ap.range(12).map(abs, executor="thread", ordered=False).shuffle(4)
        return Loader(numbers.map(support.example).batch(3))

    saver = saving(lambda trainer, hook: trainer.save_checkpoint(f"{hook}-{trainer.global_step}"))
    make_trainer(callbacks=[saver]).fit(make_module(unordered))
    for name in "batch-4", "epoch-4":
        make_trainer().fit(rest := make_module(unordered), ckpt_path=name)
        assert len(rest.trained) == 8
    with pytest.raises(ap.StateError, match="end of an epoch"):
        make_trainer().fit(make_module(unordered), ckpt_path="batch-2")


def test_saving_after_fit_and_without_a_state(launch):
    launch(saves_after_fit_and_without_a_state, 1)


def fit_and_resume(make_loader, first_options, rest_options, make_other=None):
    """What two jobs trained on. The second resumes from the first one's latest checkpoint."""
    from lightning.pytorch.callbacks import ModelCheckpoint

    saver = ModelCheckpoint(tempfile.mkdtemp(dir=".") if support.place()[0] == 1 else "saved")
    first, rest = make_module(make_loader), make_module(make_other or make_loader)
    callbacks = [saver, *first_options.pop("callbacks", [])]
    make_trainer(enable_checkpointing=True, callbacks=callbacks, **first_options).fit(first)
    make_trainer(**rest_options).fit(rest, ckpt_path=saver.best_model_path)
    return first.trained + rest.trained


def finishes_the_epoch(sized):
    expected = support.unbroken(sized, *support.place())
    make = partial(support.training, sized)
    assert fit_and_resume(make, {"max_steps": 3}, {}) == expected
    if support.place()[0] > 1:
        return
    for steps in 9, 13:
        assert fit_and_resume(make, {"max_steps": steps}, {}) == expected
    reloading = {"reload_dataloaders_every_n_epochs": 1}
    assert fit_and_resume(make, {"max_steps": 13}, reloading) == expected

    def stop(trainer, hook):  # As `max_time` and early stopping do.
        trainer.should_stop = trainer.global_step == 4

    assert fit_and_resume(make, {"callbacks": [saving(stop)]}, {}) == expected
    limited = {"limit_train_batches": 2}
    trained = fit_and_resume(make, {"max_epochs": 1, **limited}, limited)
    assert trained == [batch for step, batch in enumerate(expected) if step % 9 < 2]


@pytest.mark.parametrize("sized", [True, False], ids=["sized", "unsized"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_an_epoch_that_was_cut_short_is_finished(launch, ranks, sized):
    launch(finishes_the_epoch, ranks, sized=sized)


def resumes_between_epochs():
    pipes = []

    def unseeded():
        pipes.append(ap.range(12).shuffle().map(support.example).batch(3))
        return Loader(pipes[-1])

    trained = fit_and_resume(unseeded, {"max_epochs": 1}, {})
    assert trained == [support.ids(x) for n in range(3) for x in pipes[0].iterate(epoch=n)]

    other, warning = partial(support.training, True), "the last cannot be finished"
    for options, steps in ({"max_epochs": 1}, 4), ({"max_steps": 2}, 2):
        assert warning not in Path("log-0").read_text()
        trained = fit_and_resume(unseeded, options, {}, other)
        assert trained[steps:] == support.unbroken(True, 1, 0)[9:]
    assert warning in Path("log-0").read_text()


def test_drawn_seeds_outlast_an_epochs_end_and_the_data_may_change_there(launch):
    launch(resumes_between_epochs, 1)


def trains_on_growing_files():
    ranks, rank = support.place()

    def add_file(folder, number):
        rows = range(12 * number, 12 * number + 12)
        Path(folder, f"{number}.jsonl").write_text("".join(f"{row}\n" for row in rows))

    def grow(folder, trainer, hook):
        if hook == "epoch":
            add_file(folder, trainer.current_epoch + 1)

    for reloads, steps in (1, 4 + 8), (0, 4 + 4):
        (folder := Path(f"files-{rank}-{reloads}")).mkdir()
        add_file(folder, 0)
        rows = ap.read_jsonl(folder, index=f"index-{rank}-{reloads}").shard(ranks, rank)
        loader = Loader(rows.map(support.example).batch(3), uneven="stop")
        assert "it had planned" not in Path(f"log-{rank}").read_text()
        options = {"max_epochs": 2, "reload_dataloaders_every_n_epochs": reloads}
        trainer = make_trainer(callbacks=[saving(partial(grow, folder))], **options)
        trainer.fit(module := make_module(lambda loader=loader: loader))
        assert len(module.trained) == steps // ranks
    assert "it had planned" in Path(f"log-{rank}").read_text()


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_length_follows_the_files(launch, ranks):
    launch(trains_on_growing_files, ranks)


def trains_under_fabric():
    import lightning

    ranks, rank = support.place()
    fabric = lightning.Fabric(accelerator="cpu", devices=ranks, strategy="ddp")
    fabric.launch()
    loader, expected = support.training(True), support.unbroken(True, ranks, rank)
    loader.set_epoch(0)
    assert support.ids(fabric.to_device(next(iter(loader)))) == expected[0]
    fabric.save("fabric.ckpt", {"loader": loader})
    fabric.load("fabric.ckpt", {"loader": (resumed := support.training(True))})
    assert list(map(support.ids, resumed)) == expected[1:4]
    with pytest.raises(TypeError, match="DataLoader"):
        fabric.setup_dataloaders(loader)


def test_fabric(launch):
    launch(trains_under_fabric, 2)


def hand_overs():
    rank = support.place()[1]
    early = support.training(True)  # There is no process group yet.
    make_trainer().fit(module := make_module(), early)
    assert module.trained == support.unbroken(True, 2, rank)

    for sized in True, False:
        module = make_module(None, partial(support.validation, 9, sized))
        make_trainer().validate(module, verbose=False)
        assert module.validated == list(range(rank, 9, 2))
        stopping = Loader(support.batches(sized, 2, rank), uneven="stop")
        with pytest.raises(ap.ArgumentError, match="uneven='keep'"):
            make_trainer().validate(module, stopping)

    own, whole = support.batches(True, 2, rank), ap.range(8).map(support.example).batch(2)
    for loader, spelling in [
        (Loader(whole, uneven="stop"), "no shard.*trainer.global_rank"),
        (Loader(support.batches(True, 1, 0), uneven="stop"), r"has shard\(1, 0\)"),
        (Loader(own, uneven="keep"), "uneven='stop'"),
        (torch.utils.data.DataLoader(Loader(own, uneven="stop"), None), "the Loader itself"),
    ]:
        with pytest.raises(ap.ArgumentError, match=spelling):
            make_trainer().fit(make_module(), loader)

    sampler = torch.utils.data.DistributedSampler(range(8))
    sampled = ap.from_iterable(sampler).map(support.example).batch(4)
    make_trainer().fit(module := make_module(), Loader(sampled, uneven="stop", sharded=True))
    assert len(set(map(tuple, module.trained))) == support.EPOCHS


def test_each_hand_over_is_right_or_refused(launch):
    launch(hand_overs, 2)
