"""The table of ranks that divide their time unlike the rest of their run."""

from panels import Column, listing
from queries import ranks_with_phases, running, shares, with_host

# Waiting for other ranks is what a culprit does to the rest, so it makes no rank odd.
_PHASES = 'phase!="communication"'
# A rank is compared with all the others, whichever are chosen. One without a phase spends 0 in it.
_EVERY_RANK = 'rank=~".*"'
_TOTAL = f"sum by (run, phase) ({shares(f'{_EVERY_RANK}, {_PHASES}')})"
_RANKS = f"({ranks_with_phases(_EVERY_RANK)} > 1.5)"
# `own - (total - own) / (ranks - 1) > 0.1`, solved for `own` so that it is read only once.
_LIMIT = f"(({_TOTAL} - 0.1) / on (run) group_left () {_RANKS} + 0.1)"
_OVER = running(f"{shares(_PHASES)} > on (run, phase) group_left () {_LIMIT}")
_ODD = f"topk by (run) (10, {_OVER})"
_OTHERS = (
    f"({_TOTAL} - on (run, phase) group_right () {_ODD}) / on (run) group_left () ({_RANKS} - 1)"
)


def odd_ranks(labels, *, link, width):
    return listing(
        "Odd ranks",
        "Ranks whose share of time in a phase is over ten points above the other ranks' average."
        " The others wait for them. Pipeline stages differ by design.",
        labels | {"rank": "Rank", "host": "Host", "phase": "Phase"},
        [
            Column("This rank", with_host(_ODD), "percentunit", red=0, bar=True),
            Column("Other ranks", _OTHERS, "percentunit", bar=True),
        ],
        sort="This rank",
        link=link,
        empty="None",
        width=width,
    )
