"""Batches of 256 delivered to a GPU: `python -m benchmarks gpu`.

The targets are set for an H100 with 16 cores. It needs the `cuda12` or `cuda13` extra, and the
`image` extra for JPEGs. Only the peers need PyTorch, in a build with CUDA. A pass ends only when
the GPU has finished with its last batch. `benchmarks.hardware` runs these rows after the tests.
"""

from functools import partial

import numpy as np

import asyncpipe as ap
from benchmarks import corpus, drawn_photos, peers
from benchmarks.corpus import IMAGE_SIZE, decode_with_pillow
from benchmarks.harness import CORES, Row
from benchmarks.rows import big, jpeg
from benchmarks.targets import of_limit, times_best

BATCH = 256
_PEER = "cupy torch"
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


def as_cupy(batch):
    """A peer's tensor becomes an array over the same memory."""
    import cupy

    return cupy.asarray(batch)


def extremes(batch):
    images = as_cupy(batch).reshape(len(batch), -1)
    return np.stack([images.min(axis=1).get(), images.max(axis=1).get()], axis=1)


arrays = Row(
    "gpu-arrays",
    "float32 3x224x224 from workers to the GPU",
    size=240 * BATCH,
    step=BATCH,
    marks=extremes,
    expected=big.row.expected,
    targets=[times_best(5), of_limit()],
)


@arrays.ours(needs="cupy")
def arrays_pipeline(n):
    return ap.range(n).map(big.make_image, executor="thread").batch(BATCH).prefetch(device="cuda")


@arrays.aside("asyncpipe, processes", needs="cupy")
def arrays_from_processes(n):
    return ap.range(n).map(big.make_image, executor="process").batch(BATCH).prefetch(device="cuda")


@arrays.peer("DataLoader, pinned", needs=_PEER, share=1 / 2)
def arrays_loader(n, tuned=False):
    return pinned_loader(big.make_image, range(n), tuned=tuned)


@arrays.peer("DataLoader, pinned, persistent, side stream", needs=_PEER, share=1 / 2)
def arrays_loader_tuned(n):
    return arrays_loader(n, tuned=True)


@arrays.limit("the link: one pinned batch again and again", needs="cupy")
def bare_copies(n):
    import cupy
    import cupyx

    host = cupyx.empty_pinned((BATCH, *big.SHAPE), np.float32)
    np.stack([big.make_image(i) for i in range(BATCH)], out=host)

    def one_pass():
        for start in range(0, n, BATCH):
            batch = cupy.empty(host.shape, host.dtype)
            batch.set(host, stream=cupy.cuda.get_current_stream())
            batch += start
            yield batch
        cupy.cuda.runtime.deviceSynchronize()

    return one_pass


photos = Row(
    "gpu-jpeg",
    "JPEG to uint8 224x224 on the GPU",
    size=160 * BATCH,
    step=BATCH,
    marks=lambda batch: corpus.pixel_marks(as_cupy(batch).get()),
    expected=drawn_photos.pixel_marks,
    agree=jpeg.like_pillow,
    targets=[times_best(2.5)],
)


@photos.ours(needs="cupy nvidia.nvimgcodec PIL simplejpeg cv2")
def photos_pipeline(n):
    batches = ap.from_iterable(drawn_photos.files(n)).fetch().batch(BATCH)
    return batches.decode_images(IMAGE_SIZE, device="cuda")


@photos.peer("DataLoader, pinned, Pillow", needs=f"{_PEER} PIL", share=1 / 2)
def photos_loader(n):
    return pinned_loader(decode_with_pillow, drawn_photos.files(n), tuned=False)


@photos.peer("DataLoader, pinned, persistent, simplejpeg", needs=f"{_PEER} PIL simplejpeg cv2")
def photos_loader_tuned(n):
    jpeg.one_opencv_thread()
    return pinned_loader(jpeg.decode_fast, drawn_photos.files(n), tuned=True)


_IMAGES = [big.make_image(value) for value in range(3)]

steps = Row(
    "gpu-step",
    "a 154 MB batch behind a 10 ms step; an item is a step",
    size=500,
    marks=lambda corner: corner.get(),
    expected=lambda n: np.arange(n) % len(_IMAGES),
    targets=[of_limit(1 / 1.03), times_best()],
)


def ready_image(index):
    return _IMAGES[index // BATCH % len(_IMAGES)]


def stepping(start_pass):
    """The step reads its batch only at its end, when a careless loader has overwritten it."""
    import cupy

    spin = partial(cupy.RawKernel(_SPIN, "spin"), (1,), (1,), (np.int64(_STEP_NANOSECONDS),))

    def one_pass():
        for batch in start_pass():
            spin()
            yield as_cupy(batch).ravel()[:1].copy()
        cupy.cuda.runtime.deviceSynchronize()

    return one_pass


@steps.add("ours", "asyncpipe", needs="cupy")
def steps_pipeline(n):
    return stepping(
        ap.range(n * BATCH).map(ready_image).batch(BATCH).prefetch(device="cuda").iterate
    )


@steps.peer("DataLoader, pinned, persistent, side stream", needs=_PEER, share=1 / 4)
def steps_loader(n):
    return stepping(pinned_loader(ready_image, range(n * BATCH), tuned=True))


@steps.limit("data already on the GPU", needs="cupy")
def steps_alone(n):
    import cupy

    batches = [cupy.asarray(np.stack([image] * BATCH)) for image in _IMAGES]
    return stepping(lambda: (batches[step % len(batches)] for step in range(n)))
