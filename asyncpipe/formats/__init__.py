"""Bytes to records, one format a file, with no I/O of their own."""
