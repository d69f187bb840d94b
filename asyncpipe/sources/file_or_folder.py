"""A reader over one name in a store, which only a request can tell from a folder's."""

from contextlib import aclosing

from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.node import Node
from asyncpipe.sources.records import FileNode, ReadFiles
from asyncpipe.storage.config import File


class FileOrFolder(Node):
    """To a checkpoint it is the reader of that one file, as it is for a name with a suffix."""

    could_have_index = True

    def __init__(self, as_file: FileNode, as_folder: ReadFiles) -> None:
        self.kind = as_file.kind
        super().__init__(**as_file.settings)
        self.traits, self.content = as_file.traits, as_file.content
        self._as_file, self._as_folder = as_file, as_folder

    async def files(self, context: Context) -> list[File]:
        return await self._as_folder.source.files(context)

    async def run(self, context: Context, state: State) -> Stream:
        is_file = await self.files(context) == [self._as_file.file]
        node = context.shared.plan(self._as_file if is_file else self._as_folder, self.needs)
        async with aclosing(node.run(context, state)) as stream:
            async for chunk in stream:
                yield chunk
                del chunk
