"""The stages that have no input: ranges, arrays, iterables, queues and files."""
