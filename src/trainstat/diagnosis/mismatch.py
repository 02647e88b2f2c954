"""Ranks that all wait, in collectives that can never meet.

This goes by the order in which each entered them, so it holds however far a host has run ahead.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import permutations

from trainstat.diagnosis import words
from trainstat.diagnosis.job import Job
from trainstat.model.facts import Facts, Stall
from trainstat.model.finding import Finding
from trainstat.model.phases import COMMUNICATION
from trainstat.model.reasons import NEXT_STEPS
from trainstat.model.snapshot import Call

_DEFAULT_GROUP = "0"
_MAX_KINDS = 64  # of ranks that have come equally far, which are compared in pairs

_Side = tuple[list[Facts], str, Call]  # ranks, a group, and what they have entered there


def explain(job: Job, waits: dict[Facts, Stall]) -> Finding | None:
    """`waits` has every rank that is left."""
    if not job.is_whole:
        return None
    sides = next(_in_one_group([*waits]), None) or next(_across_groups([*waits]), None)
    if sides is None:
        return None
    few, many = sorted(sides, key=lambda side: len(side[0]))
    seconds = words.duration(min(stall.seconds for stall in waits.values()))
    return job.finding(
        "hang",
        few[0] if len(few[0]) < len(many[0]) else (),
        max(stall.since for stall in waits.values()),
        f"{words.ranks(few[0])} entered {_told(few)}, where {words.ranks(many[0]).lower()} entered",
        f"{_told(many)}. All «have waited|waited» for {seconds}.",
        NEXT_STEPS["mismatch"],
        phase=COMMUNICATION,
        reason="mismatch",
    )


def _in_one_group(ranks: list[Facts]) -> Iterator[Sequence[_Side]]:
    """A collective of one number is not the same on all ranks. The earliest comes first."""
    found: defaultdict[tuple[int, str], dict[str, _Side]] = defaultdict(dict)
    for rank in ranks:
        for group, calls in rank.collectives.items():
            for call in calls:
                sides = found[call.number, group]
                sides.setdefault(call.name, ([], group, call))[0].append(rank)
    for key in sorted(found):
        if len(sides := found[key]) > 1:
            by_size = sorted(sides.values(), key=lambda side: len(side[0]))
            yield by_size[0], by_size[-1]


def _across_groups(ranks: list[Facts]) -> Iterator[Sequence[_Side]]:
    """A rank has entered a collective, and another has gone on to a later one without it."""
    kinds: defaultdict[tuple[object, ...], list[Facts]] = defaultdict(list)
    for rank in ranks:
        counts = tuple((group, _count(calls)) for group, calls in rank.collectives.items())
        kinds[counts].append(rank)
    for these, those in permutations([*kinds.values()][:_MAX_KINDS], 2):
        ours, theirs = these[0].collectives, those[0].collectives
        shared = [group for group in ours if group in theirs]
        ahead = [(g, x) for g in shared for x in ours[g] if x.number > _count(theirs[g])]
        for group, stray in sorted(ahead, key=lambda each: each[1].order)[:1]:
            for other in shared:
                due = (x.number for x in ours[other] if x.order > stray.order)
                number = next(due, _count(ours[other]) + 1)
                if call := next((x for x in theirs[other] if x.number >= number), None):
                    yield (these, group, stray), (those, other, call)


def _count(calls: tuple[Call, ...]) -> int:
    return calls[-1].number if calls else 0


def _told(side: _Side) -> str:
    _, group, call = side
    within = "" if group == _DEFAULT_GROUP else f" in group {group}"
    return f"{call.name}{within}{f' at {call.place}' if call.place else ''}"
