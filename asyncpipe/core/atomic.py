"""A file that is either there in full or not at all, whenever its writer dies."""

import contextlib
import os
import tempfile
import time

SUFFIX = ".part"
_ABANDONED_SECONDS = 3600


class AtomicFile:
    """Written as `<stem>.<random>.part` beside `path`, and renamed when whole. Methods block."""

    def __init__(self, path: str | os.PathLike[str], stem: str) -> None:
        self._path = path
        self.file = tempfile.NamedTemporaryFile(  # noqa: SIM115
            dir=os.path.dirname(path), prefix=f"{stem}.", suffix=SUFFIX, delete=False
        )

    def commit(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())  # Or a power cut could leave the name without the content.
        self.file.close()
        os.replace(self.file.name, self._path)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.file.close()
        with contextlib.suppress(OSError):
            os.unlink(self.file.name)


def is_abandoned(path: str | os.PathLike[str], modified: float) -> bool:
    """Whether this is an unfinished file whose writer must have been killed."""
    return os.fspath(path).endswith(SUFFIX) and time.time() - modified > _ABANDONED_SECONDS
