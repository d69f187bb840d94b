"""JPEGs of the same size as the corpus's photographs, for a machine that has only Pillow.

They are 500x375 and about 80 KB. Their detail is noise that, as in a photograph, weakens as it gets
finer, and is finer in brightness than in colour.
"""

import io
import tempfile
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from benchmarks import corpus

COUNT = 256
_SHAPE = (375, 500)
_QUALITY = 92


def _noise(rng, falloff):
    frequency = np.hypot(np.fft.fftfreq(_SHAPE[0])[:, None], np.fft.rfftfreq(_SHAPE[1]))
    spectrum = np.fft.rfft2(rng.standard_normal(_SHAPE)) / (frequency + 0.004) ** falloff
    field = np.fft.irfft2(spectrum, _SHAPE)
    return (field - field.mean()) / field.std()


def draw(seed):
    from PIL import Image

    rng = np.random.default_rng(seed)
    planes = np.dstack([45 * _noise(rng, 1.5), 15 * _noise(rng, 2.5), 15 * _noise(rng, 2.5)])
    pixels = (128 + planes).clip(0, 255).astype(np.uint8)
    output = io.BytesIO()
    Image.frombytes("YCbCr", _SHAPE[::-1], pixels.tobytes()).save(output, "JPEG", quality=_QUALITY)
    return output.getvalue()


def _folder():
    """Built on first use."""
    folder = corpus.ROOT / "drawn-photos"
    if not folder.exists():
        corpus.ROOT.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=corpus.ROOT) as scratch:
            draft = Path(scratch, folder.name)
            draft.mkdir()
            paths = [draft / f"{number:04}.jpg" for number in range(COUNT)]
            for number, path in enumerate(paths):
                path.write_bytes(draw(number))
            pixels = [corpus.decode_with_pillow(path) for path in paths]
            np.save(draft / "pixels.npy", corpus.pixel_marks(pixels))
            draft.rename(folder)
    return folder


def files(n):
    return list(islice(cycle(sorted(map(str, _folder().glob("*.jpg")))), n))


def pixel_marks(n):
    """Those of the first n images, as Pillow decodes and resizes them."""
    return corpus.marks(_folder().name, n, kind="pixels")
