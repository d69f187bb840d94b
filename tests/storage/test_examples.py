"""The examples that read sound and video."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.storage.test_zips import zipped

EXAMPLES = Path(__file__).parents[2] / "examples"


def load(name, needs, monkeypatch):
    pytest.importorskip(needs)
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module(name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "needs", "summary", "bad_file"),
    [
        ("speech_buckets", "soundfile", r"60 recordings, \d+ seconds, 1 skipped", "damaged.flac"),
        ("video_clips", "av", "8 clips, 1 skipped", "damaged.mp4"),
    ],
)
def test_each_runs_and_names_the_file_that_it_skips(name, needs, summary, bad_file):
    pytest.importorskip(needs)
    done = subprocess.run([sys.executable, EXAMPLES / f"{name}.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(summary, done.stdout)
    assert bad_file in done.stderr


def test_speech_keeps_its_pitch_and_shares_a_batch_with_its_like(tmp_path, monkeypatch):
    example = load("speech_buckets", "soundfile", monkeypatch)
    for name, rate, seconds in ("a", 8000, 1), ("b", 44_100, 1.5), ("c", 16_000, 5):
        tone = np.sin(2 * np.pi * 1000 * np.arange(rate * seconds) / rate) / 2
        example.soundfile.write(tmp_path / f"{name}.wav", np.stack([tone, tone], 1), rate)
    (tmp_path / "empty.wav").touch()
    batches = list(example.training_batches(str(tmp_path)))
    assert sorted(sorted(batch["frames"]) for batch in batches) == [[98, 148], [498]]
    loudest = np.concatenate([batch["features"][:, 50].argmax(axis=1) for batch in batches])
    assert set(loudest * example.RATE / example.WINDOW) == {1000}


def test_clips_are_the_same_from_a_remote_zip(server, tmp_path, monkeypatch):
    example = load("video_clips", "av", monkeypatch)
    folder = example.write_videos(str(tmp_path))
    videos = {str(path.relative_to(folder)): path.read_bytes() for path in tmp_path.glob("*/*")}
    url = server.put("/videos.zip", zipped(videos))
    local, remote = (list(example.training_batches(each)) for each in (folder, f"{url}/"))
    clips = np.concatenate([batch["clip"] for batch in local])
    assert np.array_equal(clips, np.concatenate([batch["clip"] for batch in remote]))
    shades = clips.mean(axis=(2, 3, 4))
    steps = [8 if label == "dawn" else -8 for batch in remote for label in batch["label"]]
    assert np.array_equal(np.sign(np.diff(shades)).T, np.sign([steps] * 7))
    assert np.allclose(np.diff(shades).mean(axis=1), steps, atol=1)  # The codec rounds each frame.
    assert len(set(shades[:, 0])) > 4
