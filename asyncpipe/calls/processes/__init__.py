"""Worker processes of our own: fresh interpreters, kept warm, reached through shared memory."""

from asyncpipe.calls.processes.runner import ProcessRunner

__all__ = ["ProcessRunner"]
