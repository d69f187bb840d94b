"""Trains a classifier with Lightning, and resumes where it stopped.

    python examples/lightning_training.py FOLDER [DEVICES]

Stop it at any time, and start it again with the same folder. It needs torch and lightning.
"""

import sys
from pathlib import Path

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import asyncpipe as ap
from asyncpipe.torch import Loader


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 4)
        points = np.random.default_rng(0).normal(size=(1075, 8)).astype(np.float32)
        self.samples = ap.from_arrays((points, points[:, :4].argmax(axis=1)))

    def own_batches(self, samples):
        # Only inside the hooks does Lightning know the rank.
        return samples.shard(self.trainer.world_size, self.trainer.global_rank).batch(16)

    def train_dataloader(self):
        return Loader(self.own_batches(self.samples.take(1000).shuffle(seed=0)), uneven="stop")

    def val_dataloader(self):
        return Loader(self.own_batches(self.samples.skip(1000)), uneven="keep")

    def training_step(self, batch, index):
        x, y = batch
        return torch.nn.functional.cross_entropy(self.linear(x), y)

    def validation_step(self, batch, index):
        x, y = batch
        right = self.linear(x).argmax(1) == y
        self.log("accuracy", right.float().mean(), batch_size=len(y), sync_dist=True)
        self.log("samples", float(len(y)), reduce_fx="sum", sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


if __name__ == "__main__":
    lightning.seed_everything(0)
    last = Path(sys.argv[1], "last.ckpt")
    saver = ModelCheckpoint(
        last.parent, last.stem, every_n_train_steps=20, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(sys.argv[2]) if sys.argv[2:] else 1,
        max_epochs=3,
        logger=False,
        callbacks=[saver],
    )
    trainer.fit(Classifier(), ckpt_path=last if last.exists() else None)
    if trainer.is_global_zero:
        found = trainer.callback_metrics
        print(f"validated {found['samples']:.0f} samples: {found['accuracy']:.1%} right")
