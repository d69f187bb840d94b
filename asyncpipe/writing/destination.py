"""What the commit protocol needs of a folder, on disk or in an object store."""

from typing import IO, NamedTuple, Protocol


class Listing(NamedTuple):
    files: list[str]
    folders: list[str]


class Destination(Protocol):
    """Names are relative to the output folder. Methods block, and raise `StorageError`."""

    location: str
    spool: str  # The local folder in which drafts take up room.

    def prepare(self, scratch: str) -> None:
        """Fail now if nothing can be written. `scratch` is a free name in the rank's own folder."""

    def list(self, folder: str) -> Listing:
        """What is directly in a folder; nothing, if it is not there."""

    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""

    def draft(self, name: str) -> IO[bytes]:
        """A seekable file for the content that `stage` will keep under `name`."""

    def stage(self, name: str, draft: IO[bytes]) -> None:
        """Make a draft durable, and close it."""

    def discard(self, name: str, draft: IO[bytes]) -> None:
        """Give up a draft, staged or not. What cannot be deleted now is left to the next writer."""

    def create(self, name: str, content: bytes, scratch: str) -> bytes:
        """Write a whole file unless there is one, and give what it holds now."""

    def publish(self, staged: str, name: str) -> bool:
        """Rename a staged file, which may have been done before. False if neither name is there."""

    def delete(self, name: str) -> None:
        """It is no error if the file is gone."""
