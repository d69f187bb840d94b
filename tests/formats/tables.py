"""Parquet, Arrow and .npy files, and checks that hold for all three readers."""

import io
import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.formats.support import comparable


def parquet_of(table, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(table), sink, **options)
    return sink.getvalue().to_pybytes()


def arrow_of(table, kind="file", rows=None, **options):
    """`table` may be a list of record batches."""
    batches = table if isinstance(table, list) else pa.table(table).to_batches(rows)
    schema = batches[0].schema if batches else pa.table(table).schema
    sink, new = pa.BufferOutputStream(), getattr(pa.ipc, f"new_{kind}")
    with new(sink, schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def npy_of(array, version=None):
    np.lib.format.write_array(sink := io.BytesIO(), array, version)
    return sink.getvalue()


def check_resumes(pipe, every=1):
    """From any element on, the elements and the states are those of an unbroken run."""

    def steps(state):
        with pipe.iterate(state=state) as run:
            return [(comparable(element), json.dumps(run.state_dict())) for element in run]

    whole = steps(None)
    for index in range(0, len(whole), every):
        assert steps(json.loads(whole[index][1])) == whole[index + 1 :], index
    return [element for element, _ in whole]


def read_skipping(read, files, **options):
    """The elements, and the message of each fault."""
    errors = []
    return list(read(files, on_error=lambda e, _: errors.append(str(e)), **options)), errors


def run_python(code, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
