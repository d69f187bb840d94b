"""Data-parallel training that is killed and goes on with exactly the next sample.

    python examples/torchrun_resume.py

starts this file under torchrun with two ranks on loopback, has one of them killed in the middle of
an epoch, and starts it again. The second job resumes from the checkpoint, finishes, and validates
every held-out sample once. It needs the `torch` extra. `train` is the part to copy.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

# PyTorch would import this on its own after init_process_group, and so keep the group for ever.
# Its threads would then outlive destroy_process_group, and now and then abort the exit.
import torch.distributed.nn

import asyncpipe as ap
from asyncpipe.torch import Loader

FEATURES, CLASSES = 16, 4
EPOCHS = 3
SAVE_EVERY = 5


def write_data(folder):
    """Points around four centres, in files of unequal length, so that one rank runs out first."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(CLASSES, FEATURES))
    sizes = {"train": [130, 90, 160, 70, 110], "valid": [101, 40, 66]}
    for split, lengths in sizes.items():
        ids = iter(range(sum(lengths)))
        for number, length in enumerate(lengths):
            with open(folder / f"{split}-{number}.jsonl", "w") as file:
                for label in rng.integers(CLASSES, size=length).tolist():
                    point = (centres[label] + rng.normal(size=FEATURES)).tolist()
                    print(json.dumps({"id": next(ids), "x": point, "y": label}), file=file)


def jitter(row, rng):
    return row | {"x": row["x"] + rng.normal(scale=0.1, size=FEATURES)}


def train(folder, kill_at):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    training = Loader(
        ap.list_files(f"{folder}/train-*.jsonl")
        .shuffle(seed=0)
        .shard(ranks, rank)
        .interleave(ap.read_jsonl, cycle_length=2)
        .shuffle(64, seed=0)
        .random_map(jitter, seed=0)
        .batch(16)
        .prefetch(executor="process"),
        uneven="stop",
    )
    validation = Loader(
        ap.list_files(f"{folder}/valid-*.jsonl")
        .shard(ranks, rank)
        .interleave(ap.read_jsonl)
        .batch(32),
        uneven="keep",
    )

    torch.manual_seed(0)
    model = torch.nn.Linear(FEATURES, CLASSES)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    step, checkpoint = 0, folder / "checkpoint.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        step = saved["step"]
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        training.load_state_dict(saved["loader"])
        if rank == 0:
            print(f"resuming after step {step}, in epoch {training.epoch}", flush=True)
    parallel = torch.nn.parallel.DistributedDataParallel(model)

    for epoch in range(training.epoch, EPOCHS):
        training.set_epoch(epoch)
        for batch in training:
            loss = torch.nn.functional.cross_entropy(parallel(batch["x"].float()), batch["y"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            with open(folder / f"steps-{rank}.jsonl", "a") as log:
                print(json.dumps([step, epoch, batch["id"].tolist()]), file=log)
            if step % SAVE_EVERY == 0:
                save(checkpoint, step, model, optimizer, training)
            if step == kill_at and rank == ranks - 1:
                os.kill(os.getpid(), signal.SIGKILL)

    validate(model, validation)


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def save(checkpoint, step, model, optimizer, loader):
    """One file with every rank's position, replaced at once, so that a kill cannot tear it."""
    if dist.get_rank() == 0:
        weights = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(
            {"step": step, "loader": loader.state_dict(), **weights}, checkpoint.with_suffix(".new")
        )
        checkpoint.with_suffix(".new").replace(checkpoint)


@torch.no_grad()
def validate(model, loader):
    # The ranks take different numbers of steps, so there is no collective inside this loop.
    ids, right = [], 0
    for batch in loader:
        ids += batch["id"].tolist()
        right += (model(batch["x"].float()).argmax(1) == batch["y"]).sum().item()
    ids, right = [i for part in gathered(ids) for i in part], sum(gathered(right))
    if dist.get_rank() == 0:
        print(
            f"validated {len(ids)} samples, {len(set(ids))} distinct: {right / len(ids):.1%} right"
        )


def torchrun(*arguments, **options):
    """Two ranks of a script, on loopback only."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    with socket.socket() as holder:  # Bound but not listening, it keeps the port for torchrun.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        command.append(f"--master-port={holder.getsockname()[1]}")
        return subprocess.run([*command, *arguments], env=environment, **options)


def demonstrate(folder):
    write_data(folder)
    print("training, until a rank is killed after step 22", flush=True)
    killed = torchrun(__file__, folder, "--kill-at=22", capture_output=True, text=True)
    if "SIGKILL" not in killed.stderr:
        sys.exit(f"the first job was not killed as planned:\n{killed.stderr}")
    torchrun(__file__, folder, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="for the data and the checkpoint")
    parser.add_argument("--kill-at", type=int, help="the step after which the last rank dies")
    options = parser.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        train(options.folder, options.kill_at)
        dist.destroy_process_group()
    else:
        with tempfile.TemporaryDirectory() as temporary:
            demonstrate(options.folder or Path(temporary))
