"""The summary as `trainstat run` prints it."""

from collections.abc import Iterator

from trainstat.diagnosis import words
from trainstat.model.status import Run
from trainstat.model.summary import Summary

_RUNS = 5  # the last ones, of a command that had many
_LEAST_SHARE = 0.005


def render(summary: Summary) -> str:
    lines = []
    if earlier := summary.runs[:-_RUNS]:
        lines.append(f"trainstat: {len(earlier)} earlier runs are not shown")
    for run in summary.runs[-_RUNS:]:
        lines += [_headline(run, summary), *(f"  {a:<11} {b}" for a, b in _rows(run) if b)]
    lines += [f"  {'Cleared':<11} {finding.message}" for finding in summary.cleared]
    return "\n".join(map(words.printable, lines))  # names and messages come from the job


def _headline(run: Run, summary: Summary) -> str:
    count = len(run.ranks)
    ranks = f"{count} rank{'s' * (count > 1)}"
    if run.world_size and run.world_size > count:
        ranks = f"{count} of {run.world_size} ranks"
    until = run.end.time if run.end else summary.started + summary.seconds
    how = run.end.text if run.end else "was last seen running"
    how = f"failed: {how}" if run.state == "died" else how
    return f"trainstat: {run.name} ({ranks}, {words.duration(max(until - run.started, 0))}) {how}"


def _rows(run: Run) -> Iterator[tuple[str, str]]:
    planned = f" of {run.planned_steps:,.0f}" if run.planned_steps else ""
    progress = [] if run.step is None else [f"step {run.step:,.0f}{planned}"]
    yield "Progress", ", ".join(progress + ([] if run.loss is None else [f"loss {run.loss:.4g}"]))
    rates = {
        "samples/s": run.samples_per_second,
        "tokens/s": run.tokens_per_second,
        "steps/s": run.steps_per_second,
    }
    measured = (f"{_number(rate)} {unit}" for unit, rate in rates.items() if rate is not None)
    yield "Throughput", ", ".join(measured)
    shares = sorted((run.phases or {}).items(), key=lambda item: -item[1])
    largest = (f"{phase} {share:.0%}" for phase, share in shares if share > _LEAST_SHARE)
    yield "Time", ", ".join(largest)
    yield "Goodput", "" if run.goodput is None else f"{run.goodput:.0%}"
    for finding in run.findings:
        yield "Finding", finding.message


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
