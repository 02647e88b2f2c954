"""A summary that `trainstat run` has saved, or a status, as a source."""

import json
from pathlib import Path

import msgspec

from trainstat.cluster.merge import Answer
from trainstat.model import summary
from trainstat.model.status import Run
from trainstat.outputs.status import verdicts


class _Saved(msgspec.Struct):
    runs: tuple[Run, ...]


def read(path: Path) -> list[Answer]:
    try:
        document = json.loads(path.read_bytes())
        if document["version"] > summary.VERSION:
            return [Answer(str(path), problem=f"{path} has a newer format. Upgrade trainstat here")]
        runs = msgspec.convert(document, _Saved).runs
    except OSError as error:
        return [Answer(str(path), problem=f"cannot read {path}: {error.strerror}")]
    except (ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError) as error:
        return [Answer(str(path), problem=f"{path} is not a summary of trainstat's ({error})")]
    if not runs:
        return [Answer(str(path), problem=f"{path} has no run: no rank of its command reported")]
    judged = (verdicts.unheard(run) if run.state == "running" else run for run in runs if run.ranks)
    return [Answer(str(path), judged=tuple(judged))]
