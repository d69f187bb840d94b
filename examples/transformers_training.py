"""Trains a tiny language model with transformers' Trainer, and resumes where it stopped.

    python examples/transformers_training.py FOLDER
    torchrun --nproc-per-node=2 examples/transformers_training.py FOLDER

Stop it at any time, and start it again with the same folder. It needs the `transformers` extra.
"""

import os
import sys

import numpy as np
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

import asyncpipe as ap
from asyncpipe.torch import Loader
from asyncpipe.trainers import Trainer

TOKENS = 16


def counting(number):
    """A sentence that counts upwards, which stands in for a tokenized text."""
    ids = (number + np.arange(4 + number % 5)) % TOKENS
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids}


def batches(numbers, args):
    padding = {"input_ids": 0, "attention_mask": 0, "labels": -100}
    own = numbers.shard(args.world_size, args.process_index)
    return own.map(counting).padded_batch(16, pad_value=padding)


if __name__ == "__main__":
    args = TrainingArguments(
        sys.argv[1],
        num_train_epochs=3,
        learning_rate=0.02,
        save_steps=20,
        report_to=[],
        use_cpu=True,
    )
    set_seed(0)
    sizes = {"vocab_size": TOKENS, "n_positions": 8, "n_embd": 32, "n_layer": 1, "n_head": 2}
    trainer = Trainer(
        GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)),
        args,
        train_dataset=Loader(batches(ap.range(500).shuffle(seed=0), args), uneven="stop"),
        eval_dataset=Loader(batches(ap.range(500, 575), args), uneven="keep"),
    )
    os.makedirs(args.output_dir, exist_ok=True)  # The Trainer makes it on rank 0 alone.
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output_dir))
    loss = trainer.evaluate()["eval_loss"]
    if trainer.is_world_process_zero():
        print(f"validation loss {loss:.3f}")
