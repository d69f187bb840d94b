"""Random clips of videos, decoded with PyAV through `File.open()`.

    pip install ".[media]"
    python examples/video_clips.py [FILES]

FILES is a folder, a glob or a zip, local or remote, such as "s3://bucket/kinetics/**/*.mp4". Of a
remote video, only the blocks that hold its index and the clip are fetched. Without FILES, the
example makes a few videos, one of which is damaged.
"""

import sys
import tempfile
from itertools import islice
from pathlib import Path

import av
import numpy as np

import asyncpipe as ap

FRAMES, STRIDE, SIZE = 8, 2, 112


def training_batches(files: str) -> ap.Pipeline:
    return (
        ap.list_files(files)
        .shuffle(seed=0)
        # FFmpeg decodes without the GIL, so threads will do. A bad file is logged and left out.
        .random_map(random_clip, seed=0, executor="thread", on_error="skip")
        .batch(4)
        .prefetch()
    )


def random_clip(file: ap.File, rng: np.random.Generator) -> dict:
    with file.open() as stream, av.open(stream) as container:
        video = container.streams.video[0]
        seconds = (container.duration or 0) / av.time_base
        latest = max(0.0, seconds - (FRAMES * STRIDE + 1) / float(video.average_rate))
        start = (video.start_time or 0) + int(rng.uniform(0, latest) / video.time_base)
        container.seek(start, stream=video)  # It lands on the key frame before.
        following = (frame for frame in container.decode(video) if frame.pts >= start)
        frames = [
            frame.to_ndarray(width=SIZE, height=SIZE, format="rgb24")
            for frame in islice(following, 0, FRAMES * STRIDE, STRIDE)
        ]
    if len(frames) < FRAMES:
        raise ValueError(f"{file!r} is too short for a clip")
    return {"clip": np.stack(frames), "label": file.relative.rpartition("/")[0]}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = sys.argv[1] if len(sys.argv) > 1 else write_videos(folder)
        with training_batches(files).iterate() as run:
            clips = 0
            for batch in run:
                clips += len(batch["clip"])
                print(batch["clip"].shape, *batch["label"])
            skipped = sum(stage.skipped for stage in run.stats().stages)
        print(f"{clips} clips, {skipped} skipped")


def write_videos(folder: str) -> str:
    """Two classes: pictures that grow brighter, and pictures that grow darker."""
    for label, shades in ("dawn", range(0, 240, 4)), ("dusk", range(240, 0, -4)):
        Path(folder, label).mkdir()
        for number in range(4):
            with av.open(f"{folder}/{label}/{number}.mp4", "w") as container:
                video = container.add_stream("mpeg4", rate=24, width=160, height=120)
                for shade in shades:
                    pixels = np.full((120, 160, 3), shade, np.uint8)
                    container.mux(video.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
                container.mux(video.encode())
    Path(folder, "dawn", "damaged.mp4").write_bytes(
        Path(folder, "dawn", "0.mp4").read_bytes()[:999]
    )
    return folder


if __name__ == "__main__":
    main()
