"""A pipeline where PyTorch code expects a `DataLoader`."""

from asyncpipe.core.errors import require

require("torch", "torch")

from asyncpipe.torch.loader import Loader  # noqa: E402

__all__ = ["Loader"]
