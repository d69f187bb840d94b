"""A target is a function from a row's results to verdicts, one for each of our contenders.

Only figures of the same run are compared. "Best" is the fastest peer, tuned or not; if any peer
is absent, failed or left out, a target that seems met is reported as open. A target that asks
for more than the row's measured limit is judged all the same, and marked as beyond it.
"""

from dataclasses import dataclass

from benchmarks.harness import ASYNC_FOR, FOR


@dataclass
class Verdict:
    what: str
    value: float
    target: str
    outcome: str  # "met", "missed", "open", or "" where there is no target.


def _measured(results, role):
    return [result for result in results if result.role == role and result.status == "ok"]


def _ratio(result, other, least, *, complete=True):
    what, ratio = f"{result.name} / {other.name}", result.median() / other.median()
    if least is None:
        return Verdict(what, ratio, "", "")
    outcome = "missed" if ratio < least else "met" if complete else "open"
    return Verdict(what, ratio, f">= {least:g}", outcome)


def _ceiling(what, value, most):
    return Verdict(what, value, f"<= {most:g}", "met" if value <= most else "missed")


def times(role, least=None):
    """At least `least` times the fastest contender in that role. With None, only shown."""

    def judge(results):
        if others := _measured(results, role):
            best = max(others, key=lambda other: other.median())
            complete = len(others) == sum(result.role == role for result in results)
            limits = [limit.median() for limit in _measured(results, "limit")]
            for ours in _measured(results, "ours"):
                verdict = _ratio(ours, best, least, complete=complete)
                if least and limits and least * best.median() > max(limits):
                    verdict.target += " (beyond the limit)"
                yield verdict

    return judge


def times_best(least=None):
    return times("peer", least)


def of_limit(least=None):
    return times("limit", least)


def of_own_limit(least):
    """Each of ours against the limit whose name begins with its own, so under the same loop."""

    def judge(results):
        for ours in _measured(results, "ours"):
            for limit in _measured(results, "limit"):
                if limit.name.startswith(ours.name):
                    yield _ratio(ours, limit, least)

    return judge


def of_ours(name, least):
    """The contender of that name, which is set aside, against each of ours."""

    def judge(results):
        for aside in _measured(results, "aside"):
            for ours in _measured(results, "ours") if aside.name == name else ():
                yield _ratio(aside, ours, least)

    return judge


def shares_of_limit(results):
    """Shows what share of the limit every other contender reaches."""
    for limit in _measured(results, "limit"):
        for role in ("ours", "aside", "peer"):
            for result in _measured(results, role):
                yield _ratio(result, limit, None)


def over_limit(most):
    """For times: at most so many milliseconds more than the limit."""

    def judge(results):
        for limit in _measured(results, "limit"):
            for ours in _measured(results, "ours"):
                extra = ours.median("ms") - limit.median("ms")
                yield _ceiling(f"{ours.name}: ms over {limit.name}", extra, most)

    return judge


def at_most(most, unit):
    def judge(results):
        for ours in _measured(results, "ours"):
            yield _ceiling(f"{ours.name}: {unit}", ours.median(unit), most)

    return judge


def _for_keeps_up(results):
    rates = {r.name: r for r in _measured(results, "ours") if "items/s" in r.samples}
    if FOR in rates and ASYNC_FOR in rates:
        yield _ratio(rates[FOR], rates[ASYNC_FOR], 0.9)


def verdicts(row, results):
    return [verdict for target in (*row.targets, _for_keeps_up) for verdict in target(results)]
