"""Worker processes of our own: fresh interpreters, kept warm, reached through shared memory."""
