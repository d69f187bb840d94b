"""A file that is either there in full or not at all, whenever its writer dies."""

import contextlib
import errno
import os
import tempfile
import time
from typing import IO

SUFFIX = ".part"
_ABANDONED_SECONDS = 3600
_NO_LINKS = (errno.EPERM, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


class AtomicFile:
    """Written as `<stem>.<random>.part` beside `path`, and renamed when whole. Methods block."""

    def __init__(self, path: str | os.PathLike[str], stem: str) -> None:
        self._path = path
        self.file = tempfile.NamedTemporaryFile(  # noqa: SIM115
            dir=os.path.dirname(path), prefix=f"{stem}.", suffix=SUFFIX, delete=False
        )

    def commit(self) -> None:
        close_durably(self.file)
        os.replace(self.file.name, self._path)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.file.close()
        with contextlib.suppress(OSError):
            os.unlink(self.file.name)


def is_abandoned(path: str | os.PathLike[str], modified: float) -> bool:
    """Whether this is an unfinished file whose writer must have been killed."""
    return os.fspath(path).endswith(SUFFIX) and time.time() - modified > _ABANDONED_SECONDS


def close_durably(file: IO[bytes]) -> None:
    """Before a rename, or a power cut could leave the name without the content."""
    file.flush()
    os.fsync(file.fileno())
    file.close()


def sync_folder(path: str) -> None:
    """Make the names in a folder outlast a power cut, on the systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def link_if_absent(source: str, target: str) -> None:
    """Give a whole file another name, or raise `FileExistsError` if that is taken."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        # FAT and many FUSE mounts have no links. A rival could come between these two steps.
        if os.path.exists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target) from None
        os.rename(source, target)
