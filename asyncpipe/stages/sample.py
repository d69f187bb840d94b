from typing import Any

from asyncpipe.core.node import Node


class Sample(Node):
    def __init__(self, source: Node, weights: Any, count: int, seed: int | None) -> None:
        raise NotImplementedError
