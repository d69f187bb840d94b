"""How calls are run: on tasks, threads, processes or the user's executor."""
