"""Trains a classifier with JAX on all local devices, and resumes where it stopped.

    python examples/jax_training.py FOLDER

Stop it at any time, and start it again with the same folder. It needs jax, and no PyTorch.
"""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import asyncpipe as ap


@jax.jit
def train_step(weights, x, y):
    def loss(weights):
        return -jnp.take_along_axis(jax.nn.log_softmax(x @ weights), y[:, None], axis=1).mean()

    return weights - 0.5 * jax.grad(loss)(weights)


def save(path, weights, position):
    """One file, replaced at once, so that the weights and the position always belong together."""
    path.with_suffix(".new").write_text(json.dumps([weights.tolist(), position]))
    path.with_suffix(".new").replace(path)


if __name__ == "__main__":
    points = np.random.default_rng(0).normal(size=(1075, 8)).astype(np.float32)
    labels = points[:, :4].argmax(axis=1)
    by_rows = NamedSharding(Mesh(jax.devices(), "batch"), PartitionSpec("batch"))
    batches = (
        ap.from_arrays((points[:1000], labels[:1000]))
        .shuffle(seed=0)
        .repeat(3)
        .batch(16 * jax.device_count(), drop_remainder=True)  # One shape, so one compilation.
        .map(lambda batch: jax.device_put(batch, by_rows))
        .prefetch(2)
    )

    checkpoint, weights, position = Path(sys.argv[1], "last.json"), jnp.zeros((8, 4)), None
    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    if checkpoint.exists():
        saved, position = json.loads(checkpoint.read_text())
        weights = jnp.array(saved)
    with batches.iterate(state=position) as run:
        for step, (x, y) in enumerate(run, 1):
            weights = train_step(weights, x, y)
            if step % 20 == 0:
                save(checkpoint, weights, run.state_dict())

    right = (points[1000:] @ weights).argmax(axis=1) == labels[1000:]
    print(f"validated {len(right)} samples: {right.mean():.1%} right")
