"""Bytes from disk, HTTP and object stores, under one resumable reader and one file cache."""
