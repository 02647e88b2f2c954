import importlib.util
import os
from typing import Any

import click

from trainstat.cli.options import endpoint_options, run_option, usage_errors
from trainstat.runtime import config

FAULTS = ("hang", "straggler", "crash", "nan", "leak", "memory")
_SECONDS: dict[str, Any] = {"type": click.FloatRange(min=0), "metavar": "SECONDS"}
_RANK: dict[str, Any] = {"type": click.IntRange(min=0), "metavar": "RANK"}


@click.command()
@click.option(
    "--ranks", type=click.IntRange(1, 64), help="Number of processes: 1, or 4 with --fault."
)
@click.option("--duration", **_SECONDS, help="End after this long, instead of at Ctrl-C.")
@click.option("--steps", type=click.IntRange(min=1), help="End after this many steps.")
@click.option(
    "--spike-after",
    **_SECONDS,
    help="From then on vary shapes, so the pool misses. To set off the alert, use 720 or more.",
)
@click.option("--spike-rank", **_RANK, help="The rank that spikes; the last by default.")
@click.option("--fault", type=click.Choice(FAULTS, case_sensitive=False), help="Break one rank.")
@click.option("--fault-after", **_SECONDS, help="When the fault begins; after 20 s by default.")
@click.option("--fault-rank", **_RANK, help="The rank that breaks; the last by default.")
@click.option(
    "--save-every", type=click.IntRange(min=1), metavar="STEPS", help="Stop for slow checkpoints."
)
@run_option
@endpoint_options
def demo(
    ranks: int | None,
    duration: float | None,
    steps: int | None,
    spike_after: float | None,
    spike_rank: int | None,
    fault: str | None,
    fault_after: float | None,
    fault_rank: int | None,
    save_every: int | None,
    run: str | None,
    **settings: Any,
) -> None:
    """Train a small NumPy network that reports a loss, phases and all five stats types."""
    if importlib.util.find_spec("numpy") is None:
        raise click.ClickException("the demo needs NumPy: pip install numpy")
    ranks = ranks or (4 if fault else 1)
    with usage_errors():  # once, here, instead of as a traceback from every rank
        if not fault and (fault_after, fault_rank) != (None, None):
            raise ValueError("--fault-after and --fault-rank need --fault")
        if fault == "straggler" and ranks == 1:
            raise ValueError("a straggler is slower than its peers, so it needs --ranks 2 or more")
        spike_rank = _one_of(ranks, spike_rank, "--spike-rank")
        fault_rank = _one_of(ranks, fault_rank, "--fault-rank")
        config.endpoint(**settings)
        settings["run"] = config.run_and_rank(run, None)[0] or "demo"
        config.serve_mode(None)

    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # tiny matrices: more threads only spin
    from trainstat.demo.launcher import launch
    from trainstat.demo.plan import Plan

    plans = [Plan(steps, duration, save_every) for _ in range(ranks)]
    plans[spike_rank].spike_after = spike_after
    plans[fault_rank].fault = fault
    plans[fault_rank].fault_after = 20.0 if fault_after is None else fault_after
    if failed := launch(plans, settings):
        raise click.ClickException(f"rank {', '.join(map(str, failed))} did not finish")


def _one_of(ranks: int, rank: int | None, flag: str) -> int:
    if rank is not None and rank >= ranks:
        raise ValueError(f"{flag} must be below --ranks, which is {ranks}")
    return ranks - 1 if rank is None else rank
