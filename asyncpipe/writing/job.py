from typing import Any

from asyncpipe.core.node import Node
from asyncpipe.storage.config import File


class Writing:
    def __init__(self, node: Node, folder: Any, format: str, **options: Any) -> None:
        raise NotImplementedError

    def run(self) -> list[File]:
        raise NotImplementedError

    async def arun(self) -> list[File]:
        raise NotImplementedError
