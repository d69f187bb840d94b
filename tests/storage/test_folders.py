import glob
import os
import pickle
import random
from pathlib import Path

import pytest

import asyncpipe as ap
from asyncpipe.storage import folders, names

DATA = [
    "_DSC1.JPG", "_MG_1.CR2", "_k=1/e.txt", "a.txt",
    "b/c/d.txt", "b/license_plate.txt", "k=v/part-0",
]  # fmt: skip
OTHER = [
    "_SUCCESS", ".a.txt.crc", "a.txt.crc", "README.md", "b/readme.TXT", "LICENSE", "b/Thumbs.db",
    "_temporary/0/x.txt", ".git/config", "b/.ipynb_checkpoints/d.txt", "SHA256SUMS",
    "_metadata", "_common_metadata", "_started_12", "_committed_12", "_delta_log/0.json",
    "_index/part-0", "_asyncpipe/job", "__MACOSX/a.txt", "a.txt._COPYING_", "lost+found/1",
    "_notes.txt", "_staging/a.txt", "._DSC1.JPG",
    "_mine/read_lines.index",
]  # fmt: skip


def make(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{path.name}\n")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["set", "_set", ".set", "set[1]", "{a,b}", "set.parquet"])
@pytest.mark.parametrize("spell", [str, Path, "{}/".format, os.path.abspath])
def test_a_folder_means_its_data_files(name, spell):
    make(*(f"{name}/{each}" for each in DATA + OTHER))
    files = pickle.loads(pickle.dumps(list(ap.list_files(spell(name)))))
    assert [file.relative for file in files] == DATA
    assert {file.root for file in files} == {str(spell(name)).rstrip("/")}
    assert list(ap.read_lines(spell(name))) == [Path(each).name for each in DATA]


@pytest.mark.parametrize(
    ("pattern", "root", "relative"),
    [
        ("set/**/*.txt", "set", "y=1/a.txt y=2/b.txt"),
        ("set/y={2,1}", "set", "y=2/b.txt y=1/a.txt"),
        ("set/y=*/", "set", "y=1/a.txt y=2/b.txt"),
        ("set/y={1..1}/a.txt", "set", "y=1/a.txt"),
        ("*/y=1/*", "", "set/y=1/a.txt"),
        ("set/y=1/a.txt", None, "a.txt"),
    ],
)
def test_a_file_knows_where_the_listing_began(pattern, root, relative):
    make("set/y=1/a.txt", "set/y=2/b.txt")
    files = list(ap.list_files(list(ap.list_files(pattern)), storage=ap.Storage()))
    assert [(file.root, file.relative) for file in files] == [(root, r) for r in relative.split()]


def test_a_folder_without_data_is_an_error():
    make("set/_SUCCESS")
    for name in "set", "gone/":
        with pytest.raises(FileNotFoundError, match="no data file"):
            list(ap.read_lines(name))


def test_folders_are_found_among_many_names(monkeypatch):
    monkeypatch.setattr(names, "_MANY_IN_A_FOLDER", 3)
    make("s/0", "s/1/a", "s/2", "t/b")
    assert list(ap.list_files(["s/{0..2}", "t"])) == ["s/0", "s/1/a", "s/2", "t/b"]


@pytest.mark.parametrize("pattern", ["set", "set/**", "set/*/*"])
def test_a_forbidden_folder_is_not_passed_over(monkeypatch, pattern):
    make("set/open/a", "set/lost+found/1", "set/closed/b")
    scandir = os.scandir

    def refusing(path):
        if path.endswith(("closed", "lost+found")):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    with pytest.raises(PermissionError, match="set/closed"):
        list(ap.list_files(pattern))
    os.rename("set/closed", "elsewhere")
    assert list(ap.list_files(pattern)) == ["set/open/a"]


@pytest.mark.parametrize("pattern", ["set", "set/**", "set/**/*.txt"])
def test_links_neither_loop_nor_double(pattern):
    make("set/v2/a.txt", "far/b.txt", "beside.txt")
    links = {"v2/self": ".", "v2/top": "..", "up": "..", "latest": "v2", "x": "../far"}
    for name, target in (links | {"y": "../far", "x/back": "../set"}).items():
        os.symlink(target, f"set/{name}")
    assert list(ap.list_files(pattern)) == ["set/v2/a.txt", "set/x/b.txt"]


def test_only_a_suffix_may_be_absent():
    make("a/1.jpg", "a/2.jsonl.gz", "b/3.png")
    assert list(ap.list_files("{a,b}/*.{jpg,png}")) == ["a/1.jpg", "b/3.png"]
    assert list(ap.list_files("a/*.jsonl{,.gz}")) == ["a/2.jsonl.gz"]
    for pattern in "a/*.{gif,png}", "{a,c}/*.{jpg,png}", "a/{1,2}*.jpg", ["a/*.jpg", "a/*.png"]:
        with pytest.raises(FileNotFoundError, match="no file matches"):
            list(ap.list_files(pattern))


def test_a_disk_cache_follows_a_folder_that_a_lane_lists():
    make("set/a.txt")
    lanes = ap.from_iterable(["set", "set/*.{txt,csv}"]).flat_map(ap.read_lines)
    assert list(lanes.cache("cache")) == ["a.txt"] * 2
    (stored,) = Path("cache").glob("*.cache")
    written = stored.stat().st_ino, stored.stat().st_mtime_ns
    assert list(lanes.cache("cache")) == ["a.txt"] * 2
    assert (stored.stat().st_ino, stored.stat().st_mtime_ns) == written
    make("set/b/c.txt")
    assert list(lanes.cache("cache")) == ["a.txt", "c.txt", "a.txt"]


def test_globs_agree_with_the_standard_library_on_disk_and_in_a_list():
    rng = random.Random(0)
    places = [rng.choices(["a", "ab", ".h", "_p", "_tmp"], k=rng.randrange(4)) for _ in range(80)]
    paths = {"/".join([*place, rng.choice(["x.t", "y.u", ".z", "_w"])]) for place in places}
    make(*paths)
    for _ in range(200):
        above = rng.choices(["*", "**", "a", "a*", ".*", "[_a]?"], k=rng.randrange(3))
        pattern = "/".join([*above, rng.choice(["*", "**", "*.t", "x.t", ".*"])])
        expected = set(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
        assert set(folders.on_disk(pattern)) == set(folders.select(pattern, paths)) == expected
        if "**" not in above:
            folder = "".join(f"{part}/" for part in above)
            assert set(folders.on_disk(folder)) == set(folders.select(folder, paths))
