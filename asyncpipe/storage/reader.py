"""How stages read a file, wherever it is: as a stream, by ranges, or whole."""

from collections.abc import Awaitable

from asyncpipe.core.context import Context
from asyncpipe.core.errors import StateError
from asyncpipe.core.locations import shown
from asyncpipe.storage import archives, members, plain, zips
from asyncpipe.storage.config import File
from asyncpipe.storage.plain import OpenFile, RandomFile
from asyncpipe.storage.reply import too_large

__all__ = [
    "OpenFile",
    "RandomFile",
    "file_version",
    "open_file",
    "open_random",
    "packed_member",
    "read_remote",
]


async def open_file(
    context: Context, file: File, *, offset: int = 0, version: str | None = None
) -> OpenFile:
    """The file's content from `offset` on. It must still have `version`, if that is given.

    A zip of one file reads as that file, under the zip's own version.
    """
    if found := await _member(context, file):
        _note(context, file, found.member.version, version)
        return OpenFile(context, await members.open_stream(context, found, offset))
    if found := await _only_member(context, file):
        _note(context, file, found.member.archive_version, version)
        opened = OpenFile(context, await members.open_stream(context, found, offset))
        opened.version = found.member.archive_version
        return opened
    opened = await plain.open_stream(context, file, offset)
    try:
        _note(context, file, opened.version, version)
    except StateError:
        await opened.aclose()
        raise
    return opened


async def open_random(context: Context, file: File, *, version: str | None = None) -> RandomFile:
    """What `open_file` gives, as ranges that can be read in any order and at the same time."""
    if found := await _only_member(context, file):
        opened = await members.open_random(context, found)
        opened = opened._replace(version=found.member.archive_version)
    else:
        opened = await open_as_it_is(context, file)
    _note(context, file, opened.version, version)
    return opened


async def open_as_it_is(context: Context, file: File) -> RandomFile:
    """Like `open_random`, except that a zip stays a zip."""
    if found := await _member(context, file):
        return await members.open_random(context, found)
    return await plain.open_random(context, file)


async def packed_member(context: Context, file: File) -> zips.Member | None:
    """The member of a zip that the file reads as, if that is compressed and so cannot seek."""
    found = await _member(context, file) or await _only_member(context, file)
    return found.member if found and found.member.method != zips.STORED else None


async def file_version(context: Context, file: File) -> str:
    if found := await _member(context, file):
        return found.member.version
    return await plain.version_of(context, file)


def read_remote(context: Context, file: File) -> Awaitable[tuple[bytes, str]]:
    """A whole object, up to the storage's limit, and its version."""
    return (_read_member if zips.may_be_member(file) else plain.read_remote)(context, file)


async def _read_member(context: Context, file: File) -> tuple[bytes, str]:
    """Or the object itself, if its name only looks like that of a zip's member."""
    if not (found := await _member(context, file)):
        return await plain.read_remote(context, file)
    if found.member.size > file.storage.max_object_size:
        raise too_large(file)
    return await members.read_whole(found), found.member.version


async def _member(context: Context, file: File) -> archives.Found | None:
    return await archives.find(context, file) if zips.may_be_member(file) else None


async def _only_member(context: Context, file: File) -> archives.Found | None:
    if not zips.is_zip(file) or await _member(context, file):
        return None
    return await archives.find_only_member(context, file)


def _note(context: Context, file: File, version: str, expected: str | None) -> None:
    if expected is not None and version != expected:
        raise StateError(
            f"{shown(file)} has changed since the state was saved, so its position means nothing "
            "now. Restore the file, or start the epoch again with iterate(epoch=...)"
        )
    if context.files_read is not None:
        context.files_read[file] = version
