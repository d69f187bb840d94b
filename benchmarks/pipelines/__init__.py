"""Everyday pipelines, each beside the best plain version: `python -m benchmarks pipelines`.

They are written as users write them, and must not be adjusted to suit the library. To add one,
put two functions in one of these modules; `comparison` shows how.
"""

MODULES = [f"{__name__}.{name}" for name in ("arrays", "tables", "sequences", "streams")]
