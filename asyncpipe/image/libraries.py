"""The libraries of the `image` extra, which are imported when they are first needed."""

import contextlib
import functools
import io
from collections.abc import Iterator
from typing import Any

from asyncpipe.core.errors import require
from asyncpipe.image.errors import ImageError

# Pillow hands EPS to Ghostscript, which runs it as a program, and cannot decode the others.
_NOT_READ = frozenset({"EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"})


@functools.cache
def library(name: str) -> Any:
    return require(name, "image")


@contextlib.contextmanager
def opened_by_pillow(data: bytes, format: str | None = None) -> Iterator[Any]:
    """Pillow's image. Whatever goes wrong while it is open becomes an `ImageError`."""
    pillow = library("PIL.Image")
    pillow.init()
    try:
        with _open(pillow, file := _Content(data), format) as image:
            file.must_not_end = library("PIL.ImageFile").LOAD_TRUNCATED_IMAGES
            yield image
    except pillow.UnidentifiedImageError:
        raise ImageError(f"not an image that Pillow reads: it starts with {data[:16]!r}") from None
    except pillow.DecompressionBombError as error:
        raise ImageError(f"the image is over max_pixels or Pillow's own limit: {error}") from None
    except (ImageError, MemoryError):
        raise
    except Exception as error:  # Each of its plugins fails in its own way.
        state = "truncated" if "truncated" in str(error).lower() else "damaged"
        raise ImageError(f"the {f'{format} ' if format else ''}image is {state}: {error}") from None


class _Content(io.BytesIO):
    """Many programs tell Pillow to pad a cut image, for the whole process. This stops it."""

    must_not_end = False

    def read(self, size: int | None = -1) -> bytes:
        if not (data := super().read(size)) and self.must_not_end and self._is_at_end():
            raise OSError("image file is truncated")
        return data

    def _is_at_end(self) -> bool:
        return self.tell() >= len(self.getvalue())


def _open(pillow: Any, file: io.BytesIO, format: str | None) -> Any:
    if format in ("JPEG", "PNG"):  # Directly, so that only our limit on pixels applies.
        return pillow.OPEN[format][0](file, "")
    return pillow.open(file, formats=[f for f in pillow.ID if f not in _NOT_READ])
