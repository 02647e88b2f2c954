"""A made-up job whose ranks are spread over machines, each with its own history and clock."""

import msgspec
from msgspec.structs import replace

from tests.diagnosis.made_up import MadeUp
from trainstat.cluster.merge import Answer, merge
from trainstat.model import report
from trainstat.model.facts import shifted
from trainstat.node.history import History
from trainstat.runtime import clock


class Machines:
    """Stands for the one history of a `MadeUp`."""

    def __init__(self, ahead):
        self.ahead, self.down = ahead, set()  # by host: how far its clock is
        self.histories = {host: History(messages=True) for host in ahead}

    def add(self, snapshots):
        for host, history in self.histories.items():
            history.add(each for each in snapshots if each.identity.host == host)

    def report(self, host):
        """Through JSON, and by that machine's clock."""
        made, by = self.histories[host].report(), self.ahead[host]

        def moved(at):
            return at and report.Moment(at.time + by, tuple(shifted(r, by) for r in at.ranks))

        parts = [
            report.Part(_moved(part.run, by), moved(part.latest), moved(part.before_end))
            for part in made.parts
        ]
        return report.decode(msgspec.json.encode(replace(made, time=made.time + by, parts=parts)))

    def answers(self):
        return [
            Answer(host, problem="down")
            if host in self.down
            else Answer(host, self.report(host), clock.wall())
            for host in self.histories
        ]

    def status(self):
        return merge(self.answers(), clock.wall())


def _moved(run, by):
    ranks = [replace(r, started=r.started + by, heartbeat=r.heartbeat + by) for r in run.ranks]
    times = tuple(time + by for time in run.chart_times)
    return replace(run, started=run.started + by, ranks=tuple(ranks), chart_times=times)


def spread(fake_clock, ahead=(300, 0, -300), each=2, **options):
    hosts = {f"node{index}": by for index, by in enumerate(ahead)}
    run = MadeUp(fake_clock, each * len(hosts), history=Machines(hosts), **options)
    for index, rank in enumerate(run.ranks):
        rank.identity = replace(rank.identity, host=f"node{index // each}")
    return run


def hang(run, *culprits, phase="backward"):
    for index, rank in enumerate(run.ranks):
        rank.stands(phase if index in culprits else "communication", node_ranks=2)


def told(run):
    run.found()
    return [(f.cause, f.rank, f.ranks, f.host, f.phase) for f in run.findings]
