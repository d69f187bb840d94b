"""Batch inference that writes its results and checkpoints in its own loop.

    python examples/batch_inference.py [folder]

Kill it at any moment and run it again with the same folder: each row is scored exactly once.
With no folder, it interrupts itself half way and then resumes.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import asyncpipe as ap

ROWS = 20_000


def model(batch):
    return {"id": batch["id"], "score": np.tanh(batch["features"].sum(axis=1))}


def score(folder, interrupt_at=None):
    checkpoint, results = folder / "checkpoint.json", folder / "scores.jsonl"
    saved = (
        json.loads(checkpoint.read_text()) if checkpoint.exists() else {"state": None, "size": 0}
    )
    batches = ap.read_jsonl(folder / "rows.jsonl").batch(256).map(model).prefetch()
    with results.open("ab") as out, batches.iterate(state=saved["state"]) as run:
        out.truncate(saved["size"])  # What was written after the checkpoint comes again.
        for step, batch in enumerate(run, 1):
            for key, value in zip(batch["id"].tolist(), batch["score"].tolist(), strict=True):
                out.write(json.dumps({"id": key, "score": value}).encode() + b"\n")
            if step == interrupt_at:
                return
            if step % 10 == 0:
                out.flush()
                os.fsync(out.fileno())
                draft = checkpoint.with_suffix(".part")
                draft.write_text(json.dumps({"state": run.state_dict(), "size": out.tell()}))
                draft.replace(checkpoint)


def main(folder, interrupt):
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "rows.jsonl").exists():
        features = np.random.default_rng(0).normal(size=(ROWS, 8)).round(3).tolist()
        lines = (json.dumps({"id": key, "features": row}) for key, row in enumerate(features))
        (folder / "rows.jsonl").write_text("\n".join(lines))
    if interrupt:
        score(folder, interrupt_at=37)
    score(folder)
    ids = [row["id"] for row in ap.read_jsonl(folder / "scores.jsonl")]
    print(f"{len(ids)} results for {len(set(ids))} rows")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(Path(sys.argv[1]), interrupt=False)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch), interrupt=True)
