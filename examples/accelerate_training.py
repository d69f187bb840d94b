"""Trains a classifier with Accelerate, and resumes where it stopped.

    python examples/accelerate_training.py FOLDER
    accelerate launch examples/accelerate_training.py FOLDER

Stop it at any time, and start it again with the same folder. It needs torch and accelerate.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator

import asyncpipe as ap
from asyncpipe.torch import Loader

if __name__ == "__main__":
    accelerator, checkpoint = Accelerator(gradient_accumulation_steps=2), Path(sys.argv[1], "last")
    place = accelerator.num_processes, accelerator.process_index
    points = np.random.default_rng(0).normal(size=(1075, 8)).astype(np.float32)
    samples = ap.from_arrays((points, points[:, :4].argmax(axis=1)))
    training = Loader(samples.take(1000).shuffle(seed=0).shard(*place).batch(16), uneven="stop")
    validation = Loader(samples.skip(1000).shard(*place).batch(16), uneven="keep")

    torch.manual_seed(0)
    model = torch.nn.Linear(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    model, optimizer, training, validation = accelerator.prepare(
        model, optimizer, training, validation
    )
    if checkpoint.exists():
        accelerator.load_state(checkpoint)  # This restores the training Loader too.

    for _ in range(training.epoch, 3):
        for step, (x, y) in enumerate(training, 1):
            with accelerator.accumulate(model):
                accelerator.backward(torch.nn.functional.cross_entropy(model(x), y))
                optimizer.step()
                optimizer.zero_grad()
            if step % 20 == 0:
                accelerator.save_state(checkpoint)

    with torch.no_grad():
        right = [accelerator.gather_for_metrics(model(x).argmax(1) == y) for x, y in validation]
    right = torch.cat(right)
    accelerator.print(f"validated {len(right)} samples: {right.float().mean():.1%} right")
    accelerator.end_training()
