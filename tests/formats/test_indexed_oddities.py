"""Untidy files give the same records and faults through an index as when they are read in turn."""

import json
import tarfile
from functools import partial

import pytest

import asyncpipe as ap
from tests.formats.support import tar_of
from tests.formats.test_webdataset import numbered, special

ROWS = range(3000)
PADDING = "x" * 40


def text(header, usual, odd):
    return header + "".join(f"{n}{odd if n % 400 == 399 else usual}\n" for n in ROWS)


def tar_with_links():
    members = [(f"{n}.cls", b"%d" % n if n % 50 else b"cat") for n in range(300)]
    members[::7] = [special(name, tarfile.LNKTYPE) for name, _ in members[::7]]
    return tar_of(members)


OBJECTS = json.dumps([{"id": n, "text": PADDING} for n in ROWS], indent=1)
CASES = {
    "array": (ap.read_json, OBJECTS),
    "bad values": (ap.read_json, OBJECTS.replace('00,\n  "text"', '00,\n  "text" ?')),
    "stray quotes": (ap.read_csv, text("n,a\n", f",{PADDING}", ',"oops')),
    "bare quotes": (ap.read_csv, text("n\ta\n", f"\t{PADDING}", '\t"Fine," she said')),
    "escapes": (ap.read_csv, text("n,a\n", f',"\\"{PADDING}\\""', ',"a\n\\\\"')),
    "row names": (ap.read_csv, text("a\tb\n", f"\t1\t{PADDING}", "\tNA\t")),
    "links": (partial(ap.read_webdataset, decode=True), tar_with_links()),
    "repeated keys": (ap.read_webdataset, tar_of(numbered(40) * 2 + [("other.c", b"")])),
}


@pytest.mark.parametrize("name", CASES)
def test_an_index_changes_nothing(write, tmp_path, name):
    read, content = CASES[name]

    def outcome(**options):
        errors = []
        pipe = read(path, on_error=lambda error, _: errors.append(str(error)), **options)
        return list(pipe), errors

    path = write(content)
    records, errors = outcome()
    assert len(records) > 80 and bool(errors) == (name in ("bad values", "stray quotes", "links"))
    assert outcome(index=tmp_path / "index") == (records, errors)


def test_building_an_index_finds_members_that_lie_apart(write, tmp_path):
    path = write(tar_of(sorted(numbered(99), key=lambda member: member[0][-1])))
    with pytest.raises(ap.FormatError, match="not next to each other"):
        next(iter(ap.read_webdataset(path, index=tmp_path / "index", on_error="skip")))
