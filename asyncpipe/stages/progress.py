"""`progress`: a tqdm bar for the elements that pass."""

import importlib
import math
from typing import Any

from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.node import Node, Passing, measured
from asyncpipe.core.threads import off_loop
from asyncpipe.core.traits import Needs


class Progress(Passing):
    kind = "progress"

    def __init__(self, source: Node, options: dict[str, Any]) -> None:
        super().__init__(source)
        self._options, self.bounded = options, source.bounded

    async def run(self, context: Context, state: State) -> Stream:
        is_whole = state is None and not context.lineage.dealt
        tqdm = (await off_loop(importlib.import_module, "tqdm.auto")).tqdm
        with tqdm(**{"total": self._total() if is_whole else None, **self._options}) as bar:
            async for chunk in context.open(self.source, state):
                # The length of indexed files is known only once they have been opened.
                if is_whole and not bar.n and "total" not in self._options:
                    bar.total = self._total()
                bar.update(len(chunk.items))
                yield chunk
                del chunk

    def _total(self) -> float | None:
        length = measured(self)
        return length if math.isfinite(length or 0) else None

    def needs_of_input(self, needs: Needs) -> Needs:
        return needs._replace(batch_size=0)
