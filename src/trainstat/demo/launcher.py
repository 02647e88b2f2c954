"""Start a process for each rank, as torchrun would."""

import multiprocessing
import os
import signal
from typing import Any

from trainstat.demo import group, train
from trainstat.demo.plan import Plan


def launch(plans: list[Plan], settings: dict[str, Any]) -> list[int]:
    """Train until the ranks end, and return those that failed."""
    if len(plans) == 1:
        train.main(0, plans[0], None, settings)
        return []
    context = multiprocessing.get_context("spawn")
    os.environ["WORLD_SIZE"] = str(len(plans))
    processes, links = [], []
    for rank, plan in enumerate(plans):
        os.environ["RANK"] = str(rank)
        ours, theirs = context.Pipe()
        with theirs:
            process = context.Process(target=train.main, args=(rank, plan, theirs, settings))
            process.start()
        processes.append(process)
        links.append(ours)

    stopping = False

    def stop(number: int, _: object) -> None:
        nonlocal stopping
        stopping = True
        for pid in filter(None, (child.pid for child in multiprocessing.active_children())):
            os.kill(pid, number)

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    lost = group.serve(links)
    # End every rank's next exchange: with an error if a rank was lost, and else quietly.
    if lost is not None and not stopping:
        group.send(links, lost)
    for link in links:
        link.close()
    for process in processes:
        process.join()
    return [rank for rank, process in enumerate(processes) if process.exitcode]
