"""Each contender of the table readers' benchmark gives what was written."""

import pytest

from benchmarks import corpus, isolate, measure, table_readers
from benchmarks.harness import rows_of

ROWS = rows_of(table_readers.__name__)


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_the_output_is_right(name, tmp_path, monkeypatch):
    row = ROWS[name]
    monkeypatch.setattr(corpus, "ROOT", tmp_path)
    monkeypatch.setattr(corpus, "_PARTS", {k: (1, *v[1:]) for k, v in corpus._PARTS.items()})
    monkeypatch.setattr(measure, "freeze_heap", lambda: None)
    for part in row.data:
        corpus.build(part)
    for contender in row.contenders.values():
        if all(map(isolate.is_installed, contender.needs.split())):
            row.measure(row, contender, row.step, 0)
