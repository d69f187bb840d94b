"""How far the trainer has come in one pass."""

from asyncpipe.core.errors import StateError
from asyncpipe.torch.position import Position
from asyncpipe.torch.steps import States, Step
from asyncpipe.torch.terms import Terms


class Progress:
    """The Loader keeps this. It holds no iterator, so leaving the loop still closes the pass."""

    def __init__(self, start: Position, terms: Terms, length: int | None) -> None:
        self.terms, self._length, self.steps = terms, length, start.steps_out_of(length)
        self.start = start._replace(steps=self.steps, length=length)
        self._ended = False
        self.is_closed = False  # The loop has ended or been left.
        self._at_start: States = list
        self._states: States | None = None  # Past the latest step.
        self._previous: States | None = None

    def begin(self, epoch: int, states: States) -> None:
        self.start, self._at_start = self.start._replace(epoch=epoch), states

    def follow(self, states: States) -> None:
        """In place of `advance`, for states that move with the steps. The caller counts those."""
        self._states = states

    def advance(self, step: Step, is_last: bool) -> None:
        self._previous, self._states, self._ended = self._states, step.states, is_last
        self.steps += 1

    def end(self) -> None:
        self._ended = True
        if self.steps < self.terms.skips:
            raise StateError(
                f"the Trainer skips {self.terms.skips} batches to resume, but the epoch has "
                f"{self.steps}. Give the Loader its true length=, or use "
                "asyncpipe.trainers.Trainer, which saves the Loader's position"
            )

    @property
    def was_only_a_look(self) -> bool:
        """The pass was left after one element, as by `next(iter(loader))`."""
        return not self._ended and self.steps == self.start.steps + 1

    def position(self) -> Position:
        untrained = self.terms.reads_ahead and not self._ended
        states, steps = self._previous if untrained else self._states, self.steps - untrained
        if states is None or steps == self.start.steps:
            ended = self._ended or self.start.ended
            known = self.start.states or self._at_start()
            return self.start._replace(states=known, begun=self.start.begun or ended, ended=ended)
        ended = self._ended or (self.terms.ends_at_length and steps == self._length)
        return Position(self.start.epoch, states(), True, ended, steps, self._length)
