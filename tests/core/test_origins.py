from contextlib import closing

from asyncpipe.core import origins
from asyncpipe.core.origins import Origins, origin_of


def test_only_the_very_bytes_have_an_origin_and_only_during_the_run():
    first, second = bytes(100), bytes(101)
    with closing(Origins()) as known:
        known.note(first, "https://user:secret@host/a.jpg?signature=1")
        known.note(second, "b.jpg")
        for element in first, (first, 7), {"jpg": first, "other": b"text"}:
            assert origin_of(element) == "https://host/a.jpg"
        assert origin_of(bytes(100)) == origin_of((first, second)) == ""
    assert origin_of(first) == ""


def test_other_bytes_at_a_reused_address_have_none():
    with closing(Origins()) as known:
        for number in range(100):
            known.note(b"%50d" % number, "a.jpg")
            assert origin_of(b"%50d" % (number + 100)) == ""


def test_only_the_latest_are_remembered(monkeypatch):
    monkeypatch.setattr(origins, "_GENERATION", 2)
    contents = [bytes(size) for size in range(10, 15)]
    with closing(Origins()) as known:
        for name, content in zip("abcde", contents, strict=True):
            known.note(content, name)
        assert list(map(origin_of, contents)) == ["", "", "c", "d", "e"]
