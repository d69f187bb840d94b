import importlib.util
from pathlib import Path

import numpy as np
import pytest

import asyncpipe as ap

torch = pytest.importorskip("torch")

from asyncpipe.torch import Loader  # noqa: E402
from tests.trainers import support  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers"),
]


def arguments(kind="TrainingArguments", **options):
    import transformers

    backend = "gloo" if support.place()[0] > 1 else None
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    return getattr(transformers, kind)("out", use_cpu=True, ddp_backend=backend, **quiet | options)


def tiny_model():
    """A real model, whose `trained` lists the batches that it has trained on."""
    from transformers import GPT2Config, GPT2LMHeadModel

    def note(model, args, batch):
        if model.training:
            support.record(batch)
            model.trained.append(support.ids(batch))

    sizes = {"vocab_size": 32, "n_positions": 4, "n_embd": 4, "n_layer": 1, "n_head": 1}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.trained = []
    model.register_forward_pre_hook(note, with_kwargs=True)
    return model


def duration(sized, accumulation=1):
    if sized:
        return {"num_train_epochs": support.EPOCHS}
    steps = -(-support.steps_an_epoch(support.place()[0]) // accumulation)
    return {"max_steps": support.EPOCHS * steps}


def train(sized, save_at=None, save_after=None):
    from transformers import TrainerCallback

    from asyncpipe.trainers import Trainer

    class Killer(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step == save_at

        def on_epoch_end(self, args, state, control, **_):
            control.should_save = epochs.pop(0) == save_after

        def on_epoch_begin(self, args, state, control, **_):
            epochs.append(int(state.epoch) if sized else state.global_step // steps)

        def on_save(self, *_, **__):
            support.kill()

    epochs, steps = [], support.steps_an_epoch(support.place()[0])
    args, loader = arguments(**duration(sized)), support.training(sized)
    trainer = Trainer(tiny_model(), args, train_dataset=loader, callbacks=[Killer()])
    trainer.train(resume_from_checkpoint=any(Path("out").glob("checkpoint-*")))


@pytest.mark.parametrize("sized", [True, False], ids=["sized", "unsized"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_kills_give_the_unbroken_run(launch, ranks, sized):
    support.check_kills(launch, train, ranks, sized)


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1)])
def test_resuming_on_another_number_of_ranks(launch, before, after):
    support.check_other_ranks(launch, train, before, after)


def resume_with_accumulation(sized):
    from asyncpipe.trainers import Trainer

    def fit(checkpoint=None, **options):
        torch.manual_seed(0)
        args = arguments(gradient_accumulation_steps=2, **duration(sized, 2), **options)
        Trainer(model := tiny_model(), args, train_dataset=support.training(sized)).train(
            checkpoint
        )
        return model

    whole = fit(save_strategy="steps", save_steps=1)
    assert whole.trained == support.unbroken(sized, 1, 0)
    for step, batches in (1, 2), (5, 9), (7, 13):
        resumed = fit(f"out/checkpoint-{step}")
        assert resumed.trained == whole.trained[batches:]
        torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("sized", [True, False], ids=["sized", "unsized"])
def test_accumulated_steps_resume_to_the_same_weights(launch, sized):
    launch(resume_with_accumulation, 1, sized=sized)


def evaluates():
    from transformers import Seq2SeqTrainer

    from asyncpipe.trainers import Trainer

    def metrics(prediction):
        return {"ids": prediction.label_ids[:, 0].tolist(), "losses": len(prediction.losses)}

    class Mixed(Trainer, Seq2SeqTrainer):
        pass

    for count, kind in (1, Trainer), (5, Trainer), (7, Mixed), (8, Trainer):
        args = arguments("Seq2SeqTrainingArguments", include_for_metrics=["loss"])
        loader = support.validation(count, sized=count != 7)
        trainer = kind(support.Model(), args, eval_dataset={"a": loader}, compute_metrics=metrics)
        found = trainer.evaluate()
        assert (found["eval_a_ids"], found["eval_a_losses"]) == (list(range(count)), count)
        assert found["eval_a_loss"] == pytest.approx(np.arange(count).mean())
        assert trainer.predict(loader).predictions[:, 0].tolist() == list(range(count))

    # The training Loader can be evaluated while it trains.
    args = arguments(eval_strategy="steps", eval_steps=3, include_for_metrics=["loss"])
    loader, model = support.training(True), tiny_model()
    trainer = Trainer(model, args, None, loader, loader, compute_metrics=metrics)
    trainer.train()
    assert model.trained == support.unbroken(True, *support.place())
    assert sorted(trainer.evaluate()["eval_ids"]) == list(range(support.SAMPLES))


@pytest.mark.parametrize("ranks", [1, 2])
def test_evaluation_counts_each_sample_once(launch, ranks):
    launch(evaluates, ranks)


def hand_overs():
    import transformers

    from asyncpipe.trainers import Trainer

    ranks, rank = support.place()
    args = arguments()
    samples = ap.range(8).shard(ranks, rank).map(support.example)
    whole = ap.range(8).map(support.example).batch(2)
    refused = [
        (transformers.Trainer, Loader(samples, uneven="stop"), {}, "asyncpipe.trainers.Trainer"),
        (Trainer, Loader(samples, uneven="stop"), {}, r"batch\(\)"),
        (Trainer, samples.batch(2), {}, "Loader of batches"),
        (Trainer, support.training(True), {"data_collator": list}, "collate=data_collator"),
    ]
    if ranks > 1:
        refused += [
            (Trainer, Loader(whole, uneven="stop"), {}, "no shard.*args.process_index"),
            (Trainer, support.validation(), {}, "uneven='stop'"),
        ]
    for kind, dataset, options, spelling in refused:
        with pytest.raises(ap.PipelineError, match=spelling):
            kind(tiny_model(), args, train_dataset=dataset, **options).train()
    undispatched = arguments(accelerator_config={"dispatch_batches": False})
    with pytest.raises(ap.PipelineError, match=r"asyncpipe.trainers.Trainer"):
        transformers.Trainer(tiny_model(), undispatched, None, support.training(True)).train()

    def own_subclass(sized, checkpoint=None, **options):
        class Own(transformers.Trainer):
            def get_train_dataloader(self):
                return support.training(sized)

            def get_eval_dataloader(self, eval_dataset=None):
                return support.validation()

        trainer = Own(tiny_model(), arguments(**duration(sized), **options))
        trainer.train(checkpoint)
        trainer.accelerator.wait_for_everyone()
        return trainer

    later = support.steps_an_epoch(ranks) + 2
    for sized in True, False:
        expected = support.unbroken(sized, ranks, rank)
        assert own_subclass(sized, save_strategy="steps", save_steps=1).model.trained == expected
        assert own_subclass(sized, "out/checkpoint-2").model.trained == expected[2:]
        if sized:
            trainer = own_subclass(sized, f"out/checkpoint-{later}")
            assert trainer.model.trained == expected[later:]
    with pytest.raises(ap.StateError, match="length="):
        own_subclass(False, f"out/checkpoint-{later}")
    if ranks > 1:
        with pytest.raises(ap.ArgumentError, match="eval_dataset=loader"):
            trainer.evaluate()


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_hand_over_is_right_or_refused(launch, ranks):
    launch(hand_overs, ranks)
