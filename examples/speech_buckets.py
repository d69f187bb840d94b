"""Speech for training: decode with soundfile, make spectrograms, and batch by duration.

    pip install ".[media]"
    python examples/speech_buckets.py [FILES]

FILES is a folder, a glob or a zip, local or remote, such as "LibriSpeech/**/*.flac". Without it,
the example makes a zip of synthetic recordings, one of which is damaged.
"""

import io
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import soundfile

import asyncpipe as ap

RATE = 16_000
WINDOW, HOP = 400, 160  # 25 ms of sound every 10 ms.
SECONDS, BATCH_SIZES = [2, 4, 8], [32, 16, 8, 4]  # So batches hold similar amounts of sound.


def training_batches(files: str) -> ap.Pipeline:
    return (
        ap.list_files(files)
        .shuffle(seed=0)
        .map(lambda file: {"name": file.relative, "file": file})
        .fetch(input_col="file", output_col="encoded", on_error="skip")
        .map(featurize, executor="thread", on_error="skip")  # A bad file is logged and left out.
        .bucket_by_length(lambda sample: sample["frames"] * HOP / RATE, SECONDS, BATCH_SIZES)
        .prefetch()
    )


def featurize(sample: dict) -> dict:
    try:
        channels, rate = soundfile.read(
            io.BytesIO(sample["encoded"]), dtype="float32", always_2d=True
        )
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{sample['name']}: {error.error_string}") from None
    sound = resample(channels.mean(axis=1), rate)
    windows = np.lib.stride_tricks.sliding_window_view(sound, WINDOW)[::HOP] * np.hanning(WINDOW)
    features = np.log(np.abs(np.fft.rfft(windows)) ** 2 + 1e-10).astype(np.float32)
    return {"name": sample["name"], "features": features, "frames": len(features)}


def resample(sound: np.ndarray, rate: int) -> np.ndarray:
    if rate == RATE:
        return sound
    length = round(len(sound) * RATE / rate)
    return np.fft.irfft(np.fft.rfft(sound), length) * length / len(sound)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = sys.argv[1] if len(sys.argv) > 1 else f"{write_recordings(Path(folder))}/**/*.flac"
        recordings = frames = places = 0
        with training_batches(files).iterate() as run:
            for batch in run:
                size, longest, _ = batch["features"].shape
                recordings += size
                frames += batch["frames"].sum()
                places += size * longest
            skipped = sum(stage.skipped for stage in run.stats().stages)
        print(f"{recordings} recordings, {frames * HOP / RATE:.0f} seconds, {skipped} skipped")
        print(f"{1 - frames / max(places, 1):.0%} of the batches is padding")


def write_recordings(folder: Path) -> Path:
    """Humming of 1 to 12 seconds, at two sample rates."""
    rng = np.random.default_rng(0)
    with zipfile.ZipFile(path := folder / "speech.zip", "w") as archive:
        for number in range(60):
            rate = (16_000, 22_050)[number % 2]
            time = np.arange(int(rate * rng.uniform(1, 12))) / rate
            sound = 0.3 * np.sin(2 * np.pi * rng.uniform(90, 250) * time) * np.sin(9 * time)
            soundfile.write(encoded := io.BytesIO(), sound, rate, format="FLAC")
            archive.writestr(f"speaker-{number % 6}/{number}.flac", encoded.getvalue())
        archive.writestr("speaker-0/damaged.flac", b"<html>Not found</html>")
    return path


if __name__ == "__main__":
    main()
