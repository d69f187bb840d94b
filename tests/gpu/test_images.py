"""On the simulation the kernel's own source runs, compiled for the CPU, after Pillow's decoder."""

# ruff: noqa: E402

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

for module in "PIL", "cv2", "simplejpeg":
    pytest.importorskip(module, reason="needs the image extra")

import asyncpipe as ap
from asyncpipe import cuda, image
from asyncpipe.core.errors import DeviceError, MissingExtra
from asyncpipe.cuda import idle
from asyncpipe.image import ImageError
from tests.gpu.test_prefetch import eventually
from tests.image.pictures import encode, furthest, picture, pillow, psnr

SIZE = (37, 50)
JPEGS = [
    encode(picture(90 + 7 * i, 150 - 9 * i, i), orientation=i + 1, quality=95) for i in range(8)
]
OTHERS = [
    encode(picture(70, 60), "PNG", orientation=6),
    encode(picture(30, 80), "WEBP", orientation=3),
    encode(picture(80, 80), mode="CMYK", orientation=8),
]
FILES = [*JPEGS[:4], *OTHERS, *JPEGS[4:], encode(picture(50, 50), mode="L")]


@pytest.fixture
def least_decibels(gpu):
    """nvJPEG rounds, and spreads the colour planes, in its own way."""
    gpu.with_kernels()
    return 32 if gpu.real else 48


def decoded(source, device, size=SIZE, **options):
    return ap.from_iterable(source).batch(6).decode_images(size, device=device, **options)


def fetched(batches):
    return np.concatenate([batch.get() for batch in batches])


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_kernel_compiles_as_cuda(tmp_path):
    source, output = Path(cuda.__file__).with_name("render.cu"), tmp_path / "render.ptx"
    subprocess.run(["nvcc", "-ptx", "-Werror", "all-warnings", source, "-o", output], check=True)
    for dtype in "uint8", "float16", "float32":
        assert f".entry render_{dtype}(" in output.read_text()


@pytest.mark.parametrize("size", [SIZE, (200, 210), (1, 1), (3, 300)])
def test_every_format_and_orientation_follows_pillow(least_decibels, size):
    for ours, data in zip(fetched(decoded(FILES, "cuda", size)), FILES, strict=True):
        assert psnr(ours, pillow(data, size)) >= least_decibels


def test_conformance_files_follow_pillow(gpu, least_decibels, conformance):
    files = [file.read_bytes() for file in sorted((conformance / "jpeg").glob("*.jpg"))]
    for ours, data in zip(fetched(decoded(files, "cuda", (224, 224))), files, strict=True):
        assert psnr(ours, pillow(data, (224, 224))) >= least_decibels
        assert gpu.real or furthest(ours, pillow(data, (224, 224))) <= 1


@pytest.mark.parametrize(
    "options",
    [
        {"crop": "center", "fraction": 0.8, "layout": "CHW"},
        {"crop": "random", "flip": True, "brightness": 0.5, "seed": 1},
        {"crop": "random", "seed": 2, "mean": image.IMAGENET_MEAN, "dtype": "float16"},
        {"flip": True, "seed": 3, "mean": (0.1, 0.5, 0.9), "std": 1, "layout": "CHW"},
    ],
    ids=str,
)
def test_the_gpu_makes_the_same_choices_as_the_cpu(least_decibels, options):
    ours = fetched(decoded(FILES * 2, "cuda", **options))
    theirs = np.concatenate(list(decoded(FILES * 2, "cpu", **options)))
    assert ours.dtype == theirs.dtype
    unit = 1 if ours.dtype == np.uint8 else 255
    for a, b in zip(ours, theirs, strict=True):
        assert psnr(a * unit, b * unit) >= min(least_decibels, 42)


def test_bad_images_are_refused_or_skipped_as_on_the_cpu(gpu, least_decibels):
    bad = [b"", JPEGS[0][:-200], b"junk", JPEGS[0][:300] + b"\xff\xd9", encode(picture(200, 200))]
    for data in bad:
        with pytest.raises(ImageError):
            list(decoded([data], "cuda", max_pixels=30_000))
    files = [JPEGS[0], *bad, *bad, b"", OTHERS[0], *bad[:2], JPEGS[1]]
    pipe = decoded(list(enumerate(files)), "cuda", input_col=1, on_error="skip", max_pixels=30_000)
    labels, images = map(fetched, zip(*pipe, strict=True))
    assert labels.tolist() == [0, 12, 15]
    for label, ours in zip(labels, images, strict=True):
        assert psnr(ours, pillow(files[label], SIZE)) >= least_decibels


def test_no_batch_is_overwritten_under_a_queued_kernel(gpu, least_decibels):
    files = [encode(np.full((20, 20, 3), 8 * (i // 6), np.uint8)) for i in range(6 * 30)]
    copies = []
    with gpu.cupy.cuda.Stream(non_blocking=True):
        for batch in decoded(files, "cuda"):
            gpu.keep_busy()
            copies.append(batch.copy())
        assert [set(copy.get().flat) for copy in copies] == [{8 * i} for i in range(30)]


def test_a_checkpoint_moves_between_devices(least_decibels):
    options = {"crop": "random", "seed": 0}
    with decoded(FILES * 2, "cpu", **options).iterate() as run:
        next(run)
        state, rest = run.state_dict(), np.concatenate(list(run))
    ours = fetched(decoded(FILES * 2, "cuda", **options).iterate(state=state))
    assert psnr(ours, rest) >= min(least_decibels, 42)


def test_the_cpu_decodes_only_what_the_gpu_cannot(simulation):
    simulation.with_kernels()
    simulation.codec.refused.add(JPEGS[5])
    ours = fetched(decoded(FILES, "auto"))
    assert sorted(simulation.codec.decoded) == sorted(set(FILES) - set(OTHERS))
    assert furthest(ours[FILES.index(JPEGS[5])], pillow(JPEGS[5], SIZE)) <= 1
    assert eventually(lambda: not simulation.cupy.record.blocks)


def test_the_kernel_is_compiled_once_and_decoders_are_kept_until_idle(simulation, monkeypatch):
    simulation.with_kernels()
    decoders = simulation.codec.decoders
    for _ in range(5):
        list(decoded(JPEGS * 3, "cuda"))
    assert simulation.cupy.record.compiled == ["render_uint8"]
    assert 1 <= len(decoders) <= 2 and all(decoder() for decoder in decoders)
    idle.release()
    monkeypatch.setattr(idle, "IDLE_SECONDS", 0.05)
    list(decoded(JPEGS, "cuda"))
    assert eventually(lambda: not any(decoder() for decoder in decoders))


def test_the_import_hides_only_complaints_about_codecs_that_we_do_not_use(tmp_path):
    (tmp_path / "nvidia").mkdir()
    (tmp_path / "nvidia" / "__init__.py").touch()
    lines = b"Failed to load nvtiff library!\nno nvjpeg\n[ERROR] [nvjpeg2k_ext] Failed\n"
    (tmp_path / "nvidia" / "nvimgcodec.py").write_text(f"import os; os.write(2, {lines})")
    program = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from asyncpipe.cuda import codec; "
        "assert codec.has_codec(); print('nvtiff, later', file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr == "no nvjpeg\nnvtiff, later\n"


def test_every_kind_of_jpeg_may_share_a_batch(gpu, least_decibels):
    """The hardware takes only some of these, and must leave the others to nvImageCodec."""
    kinds = [{"subsampling": n} for n in range(3)]
    kinds += [{"progressive": True}, {"mode": "L"}, {"optimize": True}, {"keep_rgb": True}]
    kinds += [{"restart_marker_rows": 1}]
    sizes = [(1, 1), (7, 9), (65, 63), (375, 500), (17, 4100)]
    files = [encode(picture(*size), quality=95, **kind) for size in sizes for kind in kinds]
    results = zip(fetched(decoded(files, "cuda")), files, strict=True)
    decibels = [psnr(ours, pillow(data, SIZE)) for ours, data in results]
    assert min(decibels) >= least_decibels, np.round(decibels).reshape(len(sizes), -1)


def test_a_damaged_scan_does_not_spoil_its_neighbours(least_decibels):
    good = [encode(picture(200, 300, seed), quality=95) for seed in range(3)]
    half = len(good[0]) // 2
    damaged = [good[0][:half] + part + b"\xff\xd9" for part in (b"", b"\xff\0" * 900, b"\xff\xc4")]
    files = [data for pair in zip(damaged, good, strict=True) for data in pair] * 2
    pipe = decoded(list(enumerate(files)), "cuda", input_col=1, on_error="skip")
    images = dict(zip(*map(fetched, zip(*pipe, strict=True)), strict=True))
    for label in range(1, len(files), 2):
        assert psnr(images[label], pillow(files[label], SIZE)) >= least_decibels


def test_pixels_of_another_size_than_the_headers_never_reach_the_kernel(simulation, monkeypatch):
    one = simulation.codec.Decoder.one
    monkeypatch.setattr(simulation.codec.Decoder, "one", lambda self, _, s: one(self, JPEGS[1], s))
    with pytest.raises(DeviceError, match="device='cpu'"):
        list(decoded(JPEGS[:1], "cuda"))


def test_without_nvimagecodec_auto_decodes_on_the_cpu_and_still_delivers(simulation, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.nvimgcodec", None)
    with pytest.raises(MissingExtra, match="nvimgcodec"):
        list(decoded(JPEGS, "cuda"))
    expected = [image.decode(data, (224, 224)) for data in JPEGS]
    assert np.array_equal(fetched(decoded(JPEGS, "auto", (224, 224))), expected)
    assert all(pinned for _, pinned in simulation.cupy.record.copies)


def test_full_batches_with_masks_equal_those_of_the_cpu(least_decibels):
    rows = [(data, encode(pillow(data)[..., 0], "PNG"), i) for i, data in enumerate(FILES)]
    rows[1], rows[7] = (b"", *rows[1][1:]), (rows[7][0], b"", 7)
    rows[4] = (encode(pillow(FILES[4]), "BMP"), *rows[4][1:])
    batches = ap.from_iterable(rows).batch(3, drop_remainder=True)
    options = {"input_col": (0, 1), "crop": "random", "flip": True, "seed": 0, "on_error": "skip"}
    ours, theirs = (
        list(batches.decode_images(SIZE, device=device, **options)) for device in ("cuda", "cpu")
    )
    assert [labels.get().tolist() for *_, labels in ours] == [[0, 2, 3], [4, 5, 6], [8, 9, 10]]
    for (images, masks, _), (cpu_images, cpu_masks, _) in zip(ours, theirs, strict=True):
        assert psnr(images.get(), cpu_images) >= min(least_decibels, 38)
        assert np.array_equal(masks.get(), cpu_masks)
