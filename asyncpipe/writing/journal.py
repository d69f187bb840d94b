"""The commit protocol, and the records that it keeps in the output folder.

    part-00000000.jsonl             a committed part
    _index/part-00000000.jsonl.*    where its blocks are, for `index=`
    _asyncpipe/job                  what all ranks must agree on
    _asyncpipe/0/00000000.commit    rank 0's first record: a part, and the state just past it
    _asyncpipe/0/<token>.staged     a part on its way

A part is staged, then its record is created, and then it is renamed. Creating the record is the
commit, and only one writer can do that for each number. So a part that a reader can see is final.
A writer that is killed after the commit leaves the rename to the next one.
"""

import base64
import json
import re
import secrets
import threading
from typing import IO, Any, NamedTuple

from asyncpipe.core.errors import StateError
from asyncpipe.index.written import sidecar_name
from asyncpipe.storage.folders import is_data_file, is_data_folder
from asyncpipe.writing.destination import Destination

FORMAT_VERSION = 1

_RECORDS = "_asyncpipe"
_JOB = f"{_RECORDS}/job"
_RECORD = re.compile(r"(\d+)\.commit")
_WAY_OUT = "Write to an empty folder, or delete this one to start over"


class Job(NamedTuple):
    format: str
    compression: str | None
    ranks: int
    sources: str
    # With several ranks: what they share out, and the names of the files unless those have gone.
    order: str | None = None
    files: str | None = None


class Record(NamedTuple):
    """Of one part or, without `staged`, of the end of the job."""

    staged: str | None = None
    rows: int = 0  # In this part and all before it.
    state: dict[str, Any] | None = None  # None for a live source.
    layout: Any = None  # What the encoder has settled, such as a schema.
    sidecar: str | None = None  # The part's index in base64, for whoever publishes the part.
    stages: tuple[str, ...] = ()
    references: dict[str, str] | None = None  # Hashes of the functions and what they refer to.
    inputs: str | None = None
    is_endless: bool = False  # The source is a queue or the like, so no record will mark an end.


class Draft(NamedTuple):
    name: str
    file: IO[bytes]


class Journal:
    """One rank's view of the folder. Methods block. `draft` may be called during a `commit`."""

    def __init__(self, destination: Destination, job: Job, rank: int, suffix: str) -> None:
        self.destination, self._job, self._rank, self._suffix = destination, job, rank, suffix
        self._home = f"{_RECORDS}/{rank}"
        self.parts = 0
        self.last: Record | None = None
        self._is_claimed = False
        self._missing: list[int] = []  # Parts that are committed, but not under their names.
        self._leftovers: list[str] = []
        self._drafts: set[Draft] = set()
        self._lock = threading.Lock()

    @property
    def is_finished(self) -> bool:
        return self.last is not None and self.last.staged is None

    def part_name(self, number: int) -> str:
        rank = f"{self._rank:05}-" if self._job.ranks > 1 else ""
        return f"part-{rank}{number:08}{self._suffix}"

    def refusal(self, reason: str) -> StateError:
        return StateError(f"cannot write to {self.destination.location}: {reason}. {_WAY_OUT}")

    def read(self) -> None:
        """Find where the job stands, or refuse the folder. This changes nothing."""
        # Parts are listed first: whatever a running rank has published by then has its record.
        files, folders = self.destination.list("")
        if (job := self.destination.read(_JOB)) is not None:
            self._check_job(job)
        own = self.destination.list(self._home).files
        numbers = [int(match[1]) for match in map(_RECORD.fullmatch, own) if match]
        if numbers:
            self.last = self._record(max(numbers))
            self.parts = max(numbers) + (not self.is_finished)
        names = list(map(self.part_name, range(self.parts)))
        # What readers pass over may stay.
        strangers = [
            *filter(is_data_file, set(files) - set(names)),
            *filter(is_data_folder, folders),
        ]
        if strangers := [name for name in strangers if not (job and self._is_a_peers(name))]:
            raise self.refusal(f"it holds {min(strangers)!r}, which this job did not write")
        present = set(files)
        self._missing = [number for number, name in enumerate(names) if name not in present]
        self._leftovers = [name for name in own if name.endswith(".staged")]

    def _is_a_peers(self, name: str) -> bool:
        match = re.fullmatch(rf"part-(\d{{5,}})-\d{{8,}}{re.escape(self._suffix)}", name)
        return match is not None and self._rank != int(match[1]) < self._job.ranks

    def _check_job(self, stored: bytes) -> None:
        found, job = self._parse(_JOB, stored, Job), self._job
        if found[:2] != job[:2]:
            raise self.refusal(
                f"it holds another job's output, with format={found.format!r} and "
                f"compression={found.compression!r}"
            )
        if found.sources != job.sources:
            raise self.refusal("it holds another job's output, which was made from other data")
        if found.ranks != job.ranks:
            raise self.refusal(
                f"its job has {found.ranks} ranks and this one has {job.ranks}, but a job can go "
                "on only with as many ranks as it began with"
            )
        if found.order != job.order:
            raise self.refusal(
                "its job began with other stages or seeds before shard(), and ranks must agree"
            )
        if found.files != job.files and None not in (found.files, job.files):
            raise self.refusal(
                "the input files have changed since its job began, so the ranks would share out "
                "different rows"
            )
        self._is_claimed = True

    def _record_name(self, number: int) -> str:
        return f"{self._home}/{number:08}.commit"

    def _record(self, number: int) -> Record:
        name = self._record_name(number)
        record: Record = self._parse(name, self.destination.read(name) or b"", Record)
        return record

    def _parse(self, name: str, stored: bytes, kind: Any) -> Any:
        try:
            fields = json.loads(stored)
            if (version := fields["version"]) > FORMAT_VERSION:
                raise StateError(
                    f"{self.destination.location}/{name} has format version {version}, and this "
                    f"asyncpipe reads up to {FORMAT_VERSION}: upgrade asyncpipe"
                )
            return kind(*(fields[field] for field in kind._fields))
        except (ValueError, LookupError, TypeError):
            raise self.refusal(f"its record {name} is damaged or missing") from None

    def recover(self) -> None:
        """Complete what an earlier writer had committed."""
        for number in self._missing:
            self._publish(number, self._record(number))
        if self.is_finished:
            self._clear_leftovers()
        else:
            self.destination.prepare(self._new_name())

    def _publish(self, number: int, record: Record) -> None:
        """The index comes first, so that a part that can be seen needs nothing more."""
        name = self.part_name(number)
        if record.sidecar is not None:
            place, content = sidecar_name(name), base64.b64decode(record.sidecar)
            if self._create(place, content) != content:  # That of a job whose parts were deleted.
                self.destination.delete(place)
                self._create(place, content)
        if not self.destination.publish(f"{self._home}/{record.staged}", name):
            raise self.refusal(f"{name} was written, but is gone")

    def _clear_leftovers(self) -> None:
        """Only once we have committed: until then their writer may be alive, and commit first."""
        while self._leftovers:
            self.destination.delete(f"{self._home}/{self._leftovers.pop()}")

    def _new_name(self) -> str:
        return f"{self._home}/{secrets.token_hex(8)}.staged"

    def draft(self) -> Draft:
        name = self._new_name()
        draft = Draft(name, self.destination.draft(name))
        with self._lock:
            self._drafts.add(draft)
        return draft

    def commit(
        self, record: Record, draft: Draft | None = None, sidecar: bytes | None = None
    ) -> None:
        """Add a part or, without one, mark the end."""
        if draft is not None:
            self.destination.stage(draft.name, draft.file)
            record = record._replace(staged=draft.name.rpartition("/")[2])
        if sidecar is not None:
            record = record._replace(sidecar=base64.b64encode(sidecar).decode())
        if not self._is_claimed:  # Not sooner, so that a job that never began binds no folder.
            self._check_job(self._create(_JOB, _stored(self._job)))
        if draft is not None:
            # If the next step fails, the record may still have arrived, and then it needs the part.
            with self._lock:
                if draft not in self._drafts:
                    raise StateError("the write was given up during a commit")
                self._drafts.remove(draft)
        content = _stored(record)
        if self._create(self._record_name(self.parts), content) != content:
            if draft is not None:
                self.destination.delete(draft.name)
            raise StateError(
                f"another writer of this rank has committed to {self.destination.location} "
                "meanwhile, so this one stops. Run each rank once, with a shard() of its own"
            )
        self.last = record
        if draft is not None:
            self._publish(self.parts, record)
            self.parts += 1
        self._clear_leftovers()

    def _create(self, name: str, content: bytes) -> bytes:
        return self.destination.create(name, content, self._new_name())

    def discard_drafts(self) -> None:
        with self._lock:
            drafts, self._drafts = self._drafts, set()
        for draft in drafts:
            self.destination.discard(*draft)


def _stored(fields: Job | Record) -> bytes:
    return json.dumps({"version": FORMAT_VERSION, **fields._asdict()}).encode()
