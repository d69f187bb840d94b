"""`folder`: a data set that is a folder of images for each class."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import overload

from asyncpipe.core.errors import ArgumentError, ArgumentTypeError
from asyncpipe.core.locations import is_local, is_web, shown
from asyncpipe.image.errors import SUFFIXES
from asyncpipe.storage import folders, listing, local
from asyncpipe.storage.config import DEFAULT, File, Storage, checked_storage
from asyncpipe.storage.reply import NotFound

_Classes = dict[str, list[str]]  # The files of each. Those that lie in the root are under "".
# One alone proves nothing: "train" is also a class of vehicle.
_SPLIT = re.compile(
    r"(.*[ _-])?(train(ing)?|val(id(ation)?)?|test(ing)?|eval|dev)([ _-]?set|\d*)", re.I
)

logger = logging.getLogger("asyncpipe")


class ImageFolder(Sequence[tuple[File, int]]):
    """The `(file, label)` of each image, where `classes[label]` is the name of its folder."""

    def __init__(
        self, classes: list[str], paths: list[str], labels: list[int], storage: Storage | None
    ) -> None:
        self.classes, self.labels = classes, labels
        self._paths = paths  # Local ones are plain strings, which take less memory than Files.
        self._storage = storage

    def __len__(self) -> int:
        return len(self._paths)

    @overload
    def __getitem__(self, index: int) -> tuple[File, int]: ...

    @overload
    def __getitem__(self, index: slice) -> "ImageFolder": ...

    def __getitem__(self, index: int | slice) -> "tuple[File, int] | ImageFolder":
        if isinstance(index, slice):
            return ImageFolder(self.classes, self._paths[index], self.labels[index], self._storage)
        return File(self._paths[index], self._storage), self.labels[index]

    def __iter__(self) -> Iterator[tuple[File, int]]:
        return zip(map(File, self._paths, repeat(self._storage)), self.labels, strict=True)

    def __repr__(self) -> str:
        return f"<ImageFolder of {len(self):,} images in {len(self.classes):,} classes>"


def folder(
    root: str | os.PathLike[str],
    *,
    classes: Sequence[str] | None = None,
    storage: Storage | None = None,
) -> ImageFolder:
    """The `(File, label)` of each image, for a `root` that has a folder for each class.

        photos = image.folder("photos")    # photos/cat/1.jpg, photos/dog/2.png, ...
        ap.from_iterable(photos).shuffle().batch(64).decode_images((224, 224), input_col=0)

    Labels number the folders in order of name, and `.classes` has those names. Images are known
    by their suffix, at any depth. The folder is listed now, which blocks.

    Args:
        root: a local folder, or one in a zip, in a bucket or on the Hub.
        classes: the names in the order of their labels, as when validation data lacks a class.
        storage: how to reach the files.

    Raises:
        ArgumentError: `root` has no folders of images, or one that `classes` leaves out. Without
            `classes`, also if its folders look like splits, such as "train" and "val".
        StorageError: it cannot be listed.
    """
    if not isinstance(root, str | os.PathLike):
        raise ArgumentTypeError(f"root must be the path or URL of one folder, not {root!r}")
    storage = checked_storage(storage) or (root.storage if isinstance(root, File) else DEFAULT)
    root = os.fspath(root)
    found = _list(root, storage)
    loose = found.pop("", [])
    if not any(found.values()):
        hint = ". For images with no classes, use list_files" if loose else ""
        raise ArgumentError(f"{shown(root)} has no folders with images in them{hint}")
    if loose:
        first = shown(loose[0])
        logger.warning("image.folder leaves out %d in no class, such as %s", len(loose), first)
    if classes is None:
        _check_not_above_classes(root, found)
    names = sorted(found) if classes is None else _checked_classes(classes, found)
    paths: list[str] = []
    labels: list[int] = []
    for label, name in enumerate(names):
        paths += found.get(name, ())
        labels += [label] * (len(paths) - len(labels))
    return ImageFolder(names, paths, labels, None if storage is DEFAULT else storage)


def _list(root: str, storage: Storage) -> _Classes:
    if is_web(root) and ".zip" not in root.lower():
        raise ArgumentError("HTTP has no listing, so image.folder needs a zip of a web folder")
    if is_local(root) and os.path.isdir(path := os.path.expanduser(local.path_of(root))):
        try:
            return _on_disk(path)
        except OSError as error:
            raise local.failure(error.filename or path, error) from None
    try:
        files = listing.resolve(listing.parse(root.rstrip("/") + "/**/*", storage))
    except listing.NoMatch:
        raise NotFound(f"{shown(root)} is no folder or zip with files in it") from None
    found: _Classes = {}
    for file in files:
        name, slash, _ = file.relative.partition("/")
        if _is_image(file.relative) and _is_class(name):
            found.setdefault(name if slash else "", []).append(file)
    return found


def _on_disk(root: str) -> _Classes:
    """An empty folder is a class too, so that the labels agree with those of another split."""
    found: _Classes = {"": []}
    for name in sorted(filter(_is_class, os.listdir(root))):
        if os.path.isdir(path := os.path.join(root, name)):
            found[name] = _images_in(path)
        elif _is_image(name):
            found[""].append(path)
    return found


def _images_in(path: str) -> list[str]:
    """Most classes have no folders of their own, and then need no glob."""
    with os.scandir(path) as listed:
        entries = [entry for entry in listed if entry.name[0] != "."]
    if any(map(os.DirEntry.is_dir, entries)):
        return sorted(filter(_is_image, folders.on_disk(os.path.join(path, "**"))))
    return sorted([entry.path for entry in entries if entry.name.lower().endswith(SUFFIXES)])


def _is_image(path: str) -> bool:
    return path.lower().endswith(SUFFIXES)


def _is_class(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "__pycache__", "lost+found")


def _check_not_above_classes(root: str, found: _Classes) -> None:
    """A data set often holds one folder, or one for each split, with the classes in those."""
    names = sorted(name for name, paths in found.items() if paths)
    splits = [name for name in names if _SPLIT.fullmatch(name)]
    name = max(splits or names, key=lambda name: len(found[name]))
    deeper = f"{shown(root).rstrip('/')}/{name}"
    if len(splits) > 1:
        raise ArgumentError(
            f"{shown(root)} has the folders {splits}, which look like splits and not classes. Give "
            f"one as the root, such as {deeper!r}; if they are classes, pass them all as classes="
        )
    if len(names) == 1 and all(_parent(path) != name for path in found[name]):
        raise ArgumentError(
            f"{shown(root)} has only the folder {name!r}, with more folders in it. If those are "
            f"the classes, give {deeper!r} as the root; if not, pass classes=[{name!r}]"
        )


def _parent(path: str) -> str:
    return os.path.basename(os.path.dirname(path))


def _checked_classes(classes: Sequence[str], found: _Classes) -> list[str]:
    if not isinstance(classes, list | tuple) or not all(isinstance(n, str) for n in classes):
        raise ArgumentTypeError(f"classes must be a list of folder names, not {classes!r}")
    if len(set(classes)) < len(classes):
        raise ArgumentError("classes must not have a name twice")
    if others := sorted({name for name, paths in found.items() if paths} - set(classes)):
        raise ArgumentError(f"classes leaves out the folders {others[:20]}, which have images")
    return list(classes)
