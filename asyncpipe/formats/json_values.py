"""One JSON value from its text, for every format that holds JSON."""

import json
from typing import Any

import msgspec

DECODER = msgspec.json.Decoder()


def loads(text: str | bytes) -> Any:
    """Reads what `json.loads` does, and raises its errors, but is quicker for standard JSON."""
    try:
        return DECODER.decode(text)
    except (ValueError, RecursionError):
        pass
    text = text if isinstance(text, str) else text.decode()
    try:
        # This also reads the NaN and Infinity that Python writes.
        return json.loads(text.removeprefix("\ufeff"))
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def markup_hint(text: str) -> str | None:
    """For text that starts with something which people put around JSON."""
    if text.lstrip().startswith("```"):
        return "Remove the Markdown code fence"
    if text.lstrip().startswith(("//", "#", "/*")):
        return "JSON has no comments: remove the line"
    return None
