"""The readers: pipelines of the records in files.

Each takes what `list_files` takes, reads one file after another, and fits `interleave` as it is.
A format's module is imported when its reader is first called, which keeps `import asyncpipe` light.
"""
