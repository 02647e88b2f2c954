"""Which run and rank this process is, by asking its launcher."""

import os
import socket
import sys

from trainstat.model.identity import Identity
from trainstat.model.labels import MAX_LENGTH, as_label

# Innermost launcher first: under `srun torchrun` or `mpirun` in an sbatch script, every rank
# inherits the SLURM_PROCID of the process that launched it. LOCAL_RANK is not unique.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


def resolve(run: str | None, rank: str | None, program: str | None = None) -> Identity:
    """`program`, by default this script, names a run that neither user nor launcher has named."""
    program = program or (sys.argv[0] if sys.argv else "")
    found_rank, world_size = _torch_rank() or _launcher_rank() or ("0", None)
    return Identity(
        run=run or as_label(_run(program)[:MAX_LENGTH], "run"),
        rank=rank or found_rank,
        host=as_label(socket.gethostname() or "localhost", "host"),
        world_size=world_size,
    )


def _run(program: str) -> str:
    get = os.environ.get
    if (array := get("SLURM_ARRAY_JOB_ID")) and (task := get("SLURM_ARRAY_TASK_ID")):
        return f"{array}_{task}"
    if job := get("SLURM_JOB_ID"):
        return job
    if (elastic := get("TORCHELASTIC_RUN_ID")) and elastic != "none":
        return elastic
    folder, file = os.path.split(program)
    script = os.path.basename(folder) if file == "__main__.py" else file.removesuffix(".py")
    return "python" if script in ("", "-", "-c", "-m") else script


def _torch_rank() -> tuple[str, str] | None:
    distributed = sys.modules.get("torch.distributed")
    try:
        if distributed is not None and distributed.is_initialized():
            return str(distributed.get_rank()), str(distributed.get_world_size())
    except (AttributeError, RuntimeError, ValueError):
        pass  # half imported, built without the package, or shutting down on another thread
    return None


def _launcher_rank() -> tuple[str, str | None] | None:
    for rank_variable, size_variable in _LAUNCHERS:
        if (rank := _number(rank_variable)) is not None:
            return rank, _number(size_variable)
    return None


def _number(variable: str) -> str | None:
    value = os.environ.get(variable, "").strip()
    return str(int(value)) if value.isdecimal() and len(value) < 20 else None
