import importlib.util
import multiprocessing
import os
import signal
from typing import Any

import click

from trainstat.cli.options import endpoint_options, run_option, usage_errors
from trainstat.runtime import config

_SECONDS: dict[str, Any] = {"type": click.FloatRange(min=0), "metavar": "SECONDS"}


@click.command()
@click.option("--ranks", type=click.IntRange(1, 64), default=1, help="Number of processes.")
@click.option("--duration", **_SECONDS, help="End after this long, instead of at Ctrl-C.")
@click.option(
    "--spike-after",
    **_SECONDS,
    help="From then on vary shapes, so the pool misses. To set off the alert, use 720 or more.",
)
@click.option(
    "--spike-rank", type=click.IntRange(min=0), help="The rank that spikes; the last by default."
)
@run_option
@endpoint_options
def demo(
    ranks: int,
    duration: float | None,
    spike_after: float | None,
    spike_rank: int | None,
    run: str | None,
    **settings: Any,
) -> None:
    """Train a small NumPy network that reports all five stats types."""
    if importlib.util.find_spec("numpy") is None:
        raise click.ClickException("the demo needs NumPy: pip install numpy")
    spike_rank = ranks - 1 if spike_rank is None else spike_rank
    with usage_errors():  # once, here, instead of as a traceback from every rank
        if spike_rank >= ranks:
            raise ValueError(f"--spike-rank must be below --ranks, which is {ranks}")
        config.endpoint(**settings)
        settings["run"] = config.run_and_rank(run, None)[0] or "demo"
        config.serve_mode(None)

    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # tiny matrices: more threads only spin
    from trainstat.demo import train

    if ranks == 1:
        train.main(0, duration, spike_after, settings)
        return
    os.environ["WORLD_SIZE"] = str(ranks)
    processes = []
    for rank in range(ranks):
        os.environ["RANK"] = str(rank)  # as torchrun would
        arguments = rank, duration, spike_after if rank == spike_rank else None, settings
        processes.append(
            multiprocessing.get_context("spawn").Process(target=train.main, args=arguments)
        )
        processes[-1].start()

    def stop(*_: object) -> None:
        for process in processes:
            process.terminate()

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    for process in processes:
        process.join()
    if failed := [str(rank) for rank, process in enumerate(processes) if process.exitcode]:
        raise click.ClickException(f"rank {', '.join(failed)} did not finish")
