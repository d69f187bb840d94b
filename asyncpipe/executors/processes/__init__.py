"""Worker processes of our own: fresh interpreters, kept warm, reached through shared memory."""

from asyncpipe.executors.processes.runner import ProcessRunner

__all__ = ["ProcessRunner"]
