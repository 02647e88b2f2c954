"""How far this rank has come in the sequence of collectives that all ranks share.

When one rank hangs, the others enter the next collective and wait there. All of them stop
stepping, but the hung one is left behind in the sequence.
"""

from collections.abc import Iterator

from torch import distributed

from trainstat import catalog
from trainstat.model.values import Changes


def read() -> Iterator[tuple[str, Changes]]:
    group = distributed.group.WORLD if distributed.is_available() else None
    sequence = None if group is None else group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    yield "default", {catalog.COLLECTIVE_SEQUENCE: sequence}
