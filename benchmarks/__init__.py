"""asyncpipe and its peers, side by side: `python -m benchmarks --help`.

`harness` says what a row is, `measure` how one contender is timed, and `rows/` holds the workloads.
`pipelines/` holds everyday pipelines, which are timed beside plain Python and have no targets.
"""
