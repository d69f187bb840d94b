"""Batches of 256 delivered to a GPU as PyTorch tensors: `python -m benchmarks gpu`.

The targets are set for an H100 with 16 cores. It needs the `cuda12` or `cuda13` extra and a build
of PyTorch with CUDA. A pass ends only when the GPU has finished with its last batch.
"""

from functools import partial

import numpy as np

import asyncpipe as ap
from benchmarks import corpus, peers
from benchmarks.corpus import IMAGE_SIZE, decode_with_pillow
from benchmarks.harness import CORES, Row
from benchmarks.rows import big, jpeg
from benchmarks.targets import of_limit, times_best

BATCH = 256
ON_GPU = {"device": "cuda", "framework": "torch"}
_GPU = "cupy torch"
_WORKERS = max(1, CORES - 2)  # Leaves a core for the consumer and one for the pinning thread.
_STEP_NANOSECONDS = 10_000_000
_SPIN = r"""
__device__ long long now() {
    long long time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}
extern "C" __global__ void spin(long long nanoseconds) {
    for (const long long end = now() + nanoseconds; now() < end;) {}
}
"""


def pinned_loader(fn, items, *, tuned):
    """DataLoader with pinned memory. Tuned, it also copies a batch ahead on a side stream."""
    import torch

    loader = peers.data_loader(fn, items, BATCH, tuned=tuned, num_workers=_WORKERS, pin_memory=True)
    main = torch.cuda.current_stream()
    side = torch.cuda.Stream() if tuned else main

    def one_pass():
        ready = None
        for host in loader:
            with torch.cuda.stream(side):
                batch = host.cuda(non_blocking=True)
            if ready is not None:
                yield ready
            main.wait_stream(side)
            batch.record_stream(main)
            ready = batch
        yield ready
        torch.cuda.synchronize()

    return one_pass


def extremes(batch):
    return np.stack([bound.cpu().numpy() for bound in batch.flatten(1).aminmax(dim=1)], axis=1)


arrays = Row(
    "gpu-arrays",
    "float32 3x224x224 from workers to the GPU",
    size=240 * BATCH,
    step=BATCH,
    marks=extremes,
    expected=big.row.expected,
    targets=[times_best(5), of_limit()],
)


@arrays.ours(needs=_GPU)
def arrays_pipeline(n):
    return ap.range(n).map(big.make_image, executor="thread").batch(BATCH).prefetch(**ON_GPU)


@arrays.aside("asyncpipe, processes", needs=_GPU)
def arrays_from_processes(n):
    return ap.range(n).map(big.make_image, executor="process").batch(BATCH).prefetch(**ON_GPU)


@arrays.peer("DataLoader, pinned", needs=_GPU, share=1 / 2)
def arrays_loader(n, tuned=False):
    return pinned_loader(big.make_image, range(n), tuned=tuned)


@arrays.peer("DataLoader, pinned, persistent, side stream", needs=_GPU, share=1 / 2)
def arrays_loader_tuned(n):
    return arrays_loader(n, tuned=True)


@arrays.limit("the link: one pinned batch again and again", needs=_GPU)
def bare_copies(n):
    import torch

    host = torch.from_numpy(np.stack([big.make_image(i) for i in range(BATCH)])).pin_memory()

    def one_pass():
        for start in range(0, n, BATCH):
            yield host.cuda(non_blocking=True).add_(start)
        torch.cuda.synchronize()

    return one_pass


photos = Row(
    "gpu-jpeg",
    "JPEG to uint8 224x224 on the GPU",
    size=160 * BATCH,
    step=BATCH,
    data=["photos"],
    marks=lambda batch: corpus.pixel_marks(batch.cpu()),
    expected=jpeg.row.expected,
    agree=jpeg.like_pillow,
    targets=[times_best(2.5)],
)


@photos.ours(needs=f"{_GPU} nvidia.nvimgcodec simplejpeg cv2")
def photos_pipeline(n):
    return ap.from_iterable(jpeg.photos(n)).fetch().batch(BATCH).decode_images(IMAGE_SIZE, **ON_GPU)


@photos.peer("DataLoader, pinned, Pillow", needs=_GPU, share=1 / 2)
def photos_loader(n):
    return pinned_loader(decode_with_pillow, jpeg.photos(n), tuned=False)


@photos.peer("DataLoader, pinned, persistent, simplejpeg", needs=f"{_GPU} simplejpeg cv2")
def photos_loader_tuned(n):
    jpeg.one_opencv_thread()
    return pinned_loader(jpeg.decode_fast, jpeg.photos(n), tuned=True)


_IMAGES = [big.make_image(value) for value in range(3)]

steps = Row(
    "gpu-step",
    "a 154 MB batch behind a 10 ms step; an item is a step",
    size=500,
    marks=lambda corner: corner.cpu().numpy(),
    expected=lambda n: np.arange(n) % len(_IMAGES),
    targets=[of_limit(1 / 1.03), times_best()],
)


def ready_image(index):
    return _IMAGES[index // BATCH % len(_IMAGES)]


def stepping(start_pass):
    """The step reads its batch only at its end, when a careless loader has overwritten it."""
    import cupy
    import torch

    spin = partial(cupy.RawKernel(_SPIN, "spin"), (1,), (1,), (np.int64(_STEP_NANOSECONDS),))

    def one_pass():
        for batch in start_pass():
            spin()
            yield batch.view(-1)[:1].clone()
        torch.cuda.synchronize()

    return one_pass


@steps.add("ours", "asyncpipe", needs=_GPU)
def steps_pipeline(n):
    return stepping(ap.range(n * BATCH).map(ready_image).batch(BATCH).prefetch(**ON_GPU).iterate)


@steps.peer("DataLoader, pinned, persistent, side stream", needs=_GPU, share=1 / 4)
def steps_loader(n):
    return stepping(pinned_loader(ready_image, range(n * BATCH), tuned=True))


@steps.limit("data already on the GPU", needs=_GPU)
def steps_alone(n):
    import torch

    batches = [torch.from_numpy(np.stack([image] * BATCH)).cuda() for image in _IMAGES]
    return stepping(lambda: (batches[step % len(batches)] for step in range(n)))
