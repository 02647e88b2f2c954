"""The table of ranks that divide their time unlike the rest of their run."""

from panels import Column, listing
from queries import HOSTS, PHASES, shares

# A rank is compared with all the others, whichever are chosen. One without a phase spends 0 in it.
_ALL = shares('rank=~".*"')
_PEERS = f"(count by (run) (count by (run, rank) ({_ALL})) - 1 > 0)"
_OTHERS = (
    f"((sum by (run, phase) ({_ALL}) - on (run, phase) group_right () {PHASES})"
    f" / on (run) group_left () {_PEERS})"
)
# Waiting for other ranks is what a culprit does to the rest, so it makes no rank odd.
_WAITING = '$rank_phase_seconds_total{phase="communication"}'
_ODD = f"topk by (run) (10, {PHASES} - {_OTHERS} > 0.1 unless {_WAITING})"


def odd_ranks(labels, *, link, width):
    return listing(
        "Odd ranks",
        "Ranks whose share of time in a phase is over ten points above the other ranks' average."
        " The others wait for them. Pipeline stages differ by design.",
        labels | {"rank": "Rank", "host": "Host", "phase": "Phase"},
        [
            Column("", f"{HOSTS} and on (run, rank) {_ODD}"),
            Column("This rank", f"{PHASES} and {_ODD}", "percentunit", red=0, bar=True),
            Column("Other ranks", f"{_OTHERS} and {_ODD}", "percentunit", bar=True),
        ],
        sort="This rank",
        link=link,
        empty="None",
        width=width,
    )
