"""PyTorch keeps `no_grad`, `inference_mode` and `autocast` for each thread, so they are carried."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")


class Modes(NamedTuple):
    grad: bool
    inference: bool
    autocast: tuple[tuple[str, Any], ...]  # Each device type that has it on, with its dtype.

    @classmethod
    def current(cls) -> Modes | None:
        """This thread's, or None if they are as a new thread would have them."""
        torch: Any = sys.modules.get("torch")
        if not hasattr(torch, "amp"):
            return None
        kinds = filter(
            torch.is_autocast_enabled, filter(torch.amp.is_autocast_available, _DEVICE_TYPES)
        )
        autocast = tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds)
        modes = cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)
        return None if modes == DEFAULT_MODES else modes

    @contextmanager
    def entered(self) -> Iterator[None]:
        import torch

        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for kind, dtype in self.autocast:
                stack.enter_context(torch.autocast(kind, dtype))
            yield

    def call(self, fn: Callable[[Any], Any], argument: Any) -> Any:
        """For a function that goes to another process."""
        if sys.modules.get("torch") and Modes.current() == self:
            return fn(argument)
        with self.entered():
            return fn(argument)


DEFAULT_MODES = Modes(grad=True, inference=False, autocast=())
