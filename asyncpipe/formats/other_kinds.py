"""Files of another kind than the reader's, which would otherwise come out as nonsense."""

import re

HEAD_SIZE = 265  # Up to the end of a tar header's magic word.

_MAGIC = re.compile(
    rb"(?P<tar>[^\0].{256}ustar(?:\x0000|  \0))"
    rb"|(?P<zip>PK\x03\x04)"
    rb"|(?P<archive>7z\xbc\xaf\x27\x1c|Rar!\x1a\x07)"
    rb"|(?P<xls>\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1)"
    rb"|(?P<parquet>PAR1\x15)"
    rb"|(?P<arrow>ARROW1\0\0)"
    rb"|(?P<npy>\x93NUMPY)",
    re.DOTALL,
)
_CAUSES = {
    "tar": "a tar archive. Unpack it, or read its members with read_webdataset",
    "zip": (
        "a zip archive or an Excel workbook. Name an archive's members, as in "
        "'data.zip/**/*.csv', and save a workbook as CSV"
    ),
    "archive": "a 7z or RAR archive. Unpack it",
    "xls": "an Excel workbook or another Office document. Save it as CSV or text",
    "parquet": "a Parquet file. Read it with read_parquet",
    "arrow": "an Arrow file. Read it with read_arrow",
    "npy": "a NumPy array. Read it with read_arrays",
}


def why_not_text(head: bytes | bytearray) -> str | None:
    """What a file that starts with these bytes is instead, and how to read it."""
    found = _MAGIC.match(head)
    return found and f"this is not text, but {_CAUSES[str(found.lastgroup)]}"
