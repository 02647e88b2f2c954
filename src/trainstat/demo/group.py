"""Data parallelism: each rank sends its gradients to the launcher, and waits for their mean."""

from contextlib import suppress
from multiprocessing.connection import Connection

from trainstat.demo.graph import Tensors


class Ended(Exception):
    """Another rank has come to its end, or the launcher has gone, so this rank ends too."""


def average(link: Connection, tensors: Tensors) -> Tensors:
    """A rank's side. It returns once every rank has called it."""
    send([link], tensors)
    try:
        reply: Tensors | int = link.recv()
    except (EOFError, OSError):
        raise Ended from None
    if isinstance(reply, int):
        raise RuntimeError(f"connection closed by peer: rank {reply} has gone")
    return reply


def serve(links: list[Connection]) -> int | None:
    """The launcher's side, until a rank leaves. Returns that rank unless it sent None to say so."""
    while True:
        parts = []
        for rank, link in enumerate(links):
            try:
                parts.append(link.recv())
            except (EOFError, OSError):
                return rank
            if parts[-1] is None:
                return None
        send(links, {name: sum(part[name] for part in parts) / len(parts) for name in parts[0]})


def send(links: list[Connection], message: object) -> None:
    for link in links:
        with suppress(OSError):  # the next read finds out that the other side has gone, and why
            link.send(message)
