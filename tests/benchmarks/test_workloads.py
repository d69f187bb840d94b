"""The whole jobs and the everyday pipelines must give right output, and their checks must bite."""

from collections import Counter

import numpy as np
import pytest

from benchmarks import blocks, columns, corpus, documents, isolate, measure, pipelines, rows
from benchmarks.__main__ import find
from benchmarks.harness import ASYNC_FOR, FOR, Row, rows_of
from benchmarks.isolate import Result
from benchmarks.marks import in_batches_of, row_marks
from benchmarks.measure import WrongOutput
from benchmarks.pipelines import command, comparison
from benchmarks.pipelines.tables import as_mixed
from benchmarks.targets import of_own_limit, verdicts

PIPELINES = [row for module in pipelines.MODULES for row in rows_of(module).values()]
_SLOW_TO_IMPORT = {"datasets", "polars", "tensorflow", "torch"}


@pytest.fixture(scope="module", autouse=True)
def small_corpus(tmp_path_factory):
    sizes = {"tiny-jsonl": 10}
    parts = {name: (2, sizes.get(name, 4096), part[2]) for name, part in corpus._PARTS.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corpus, "ROOT", tmp_path_factory.mktemp("corpus"))
        patch.setattr(corpus, "_PARTS", parts)
        # It would keep the garbage of other tests alive.
        patch.setattr(measure, "freeze_heap", lambda: None)
        patch.setattr(comparison, "freeze_heap", lambda: None)
        yield


def can_run(contender):
    needs = contender.needs.split()
    return _SLOW_TO_IMPORT.isdisjoint(needs) and all(map(isolate.is_installed, needs))


@pytest.mark.parametrize(
    ("name", "n"),
    [
        ("clicks-mixed", 8192),
        ("clickscsv-mixed", 8192),
        ("textbatch", 8192),
        ("arrays-repeat", 512),
        ("arrays-buffer-mixed", 512),
        ("tiny", 30),
    ],
)
def test_whole_jobs_give_what_was_written(name, n):
    [(_, row)] = find(name, rows.MODULES)
    for part in row.data:
        corpus.build(part)
    for contender in filter(can_run, row.contenders.values()):
        row.measure(row, contender, n, 0)


@pytest.mark.parametrize(
    "row", [row for row in PIPELINES if can_run(row.contenders["asyncpipe"])], ids=lambda r: r.name
)
def test_pipelines_agree_with_their_plain_versions(row):
    row.measure(row, row.contenders["asyncpipe"], comparison.SMALL, 0)


def test_a_pipeline_that_cuts_other_batches_is_refused():
    row = comparison.beside(lambda x: np.split(x, 2), np.arange, 400)(lambda x: np.split(x, 4))
    with pytest.raises(WrongOutput):
        row.measure(row, row.contenders["asyncpipe"], 400, 1)


def test_a_mix_must_keep_each_order_and_the_weights():
    def mix(seed, share=0.3):
        in_second = np.random.default_rng(seed).random(400) < share
        ids = np.where(in_second, 100 + in_second.cumsum() % 100, (~in_second).cumsum() % 100)
        return np.stack([ids, ids], axis=1)

    assert as_mixed(mix(0), mix(1))
    assert not as_mixed(mix(0)[::-1], mix(1))
    assert not as_mixed(mix(0, share=0.6), mix(1))


@pytest.mark.parametrize("name", columns.LAYOUTS["mixed"])
def test_marks_notice_one_column_out_of_step(name):
    table = columns.table("mixed", range(50))
    assert set(row_marks(table | {name: np.roll(table[name], 1)})) != set(row_marks(table))


def test_a_batch_of_another_size_is_refused():
    with pytest.raises(WrongOutput, match="3 rows"):
        in_batches_of(4)(np.arange(3))


def test_blocks_are_cut_across_their_edges():
    pieces = [{"x": x} for x in np.split(np.arange(11), [2, 3, 9])]
    cut = [batch["x"].tolist() for batch in blocks.batches(pieces, 4)]
    assert cut == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]


def test_the_commonest_pair_is_merged_first():
    merges, pieces = documents.learn(Counter({"low": 3, "slow": 1, "lot": 1}), 2)
    assert merges == [("l", "o"), ("lo", "w")]
    assert pieces == {"low": ["low"], "slow": ["s", "low"], "lot": ["lo", "t"]}


def test_variants_run_only_when_asked_for():
    def names(name, variants=False):
        return {row.name for _, row in find(name, rows.MODULES, variants)}

    assert names("clicks") == {"clicks"}
    assert names("clicks-wide") == {"clicks-wide"}
    assert "clicks-wide" not in names(None)
    assert "clicks-wide" in names(None, variants=True) & names("clicks", variants=True)
    assert "clickscsv-wide" not in names("clicks", variants=True)


def test_each_loop_is_judged_against_its_own_limit():
    figures = [(ASYNC_FOR, "ours", 10), (FOR, "ours", 10)]
    figures += [(f"{ASYNC_FOR}, bare", "limit", 20), (f"{FOR}, bare", "limit", 10)]
    results = [Result(name, role, 1, "ok", samples={"ms": [x]}) for name, role, x in figures]
    row = Row("", "", 1, targets=[of_own_limit(0.9)])
    assert [verdict.outcome for verdict in verdicts(row, results)] == ["missed", "met"]


def test_the_table_begins_with_the_worst_and_ends_with_failures():
    def result(ms):
        sides = {"plain": [1], "async for": [1], "for": [ms]}
        samples = {f"{size}, {side}": sides[side] for size in ("small", "large") for side in sides}
        return Result("asyncpipe", "ours", 1, "ok", samples=samples)

    failed = Result("asyncpipe", "ours", 1, "failed")
    lines = list(command.table({"broken": failed, "quick": result(1), "slow": result(5)}))
    assert [line.split()[0] for line in lines[2:]] == ["slow", "quick", "broken:"]
