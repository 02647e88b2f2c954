"""What a server writes in `port.lock`: the settings that decide who can reach it.

Every release compares this text with its own, so its form never changes.
"""

import os
from pathlib import Path

from trainstat.node.directory import private
from trainstat.runtime.config import Endpoint
from trainstat.runtime.descriptors import Descriptor


def of(endpoint: Endpoint) -> str:
    return f"{endpoint.url()} {'with' if endpoint.token else 'without'} a token"


def write(lock: Descriptor, endpoint: Endpoint) -> bool:
    """False if the disk is full, which is no reason not to serve."""
    try:
        os.ftruncate(lock.fileno(), 0)
        os.write(lock.fileno(), of(endpoint).encode())
    except OSError:
        return False
    return True


def read(directory: Path) -> str:
    """The signature of the present server, or of one that was killed. Empty if there is none."""
    try:
        with open(directory / "port.lock", "rb", opener=private) as file:
            return (file.read(1024) or b"").decode(errors="replace")
    except OSError:
        return ""


def protections(signature: str) -> set[str]:
    has = {"token": signature.endswith(" with a token"), "TLS": signature.startswith("https:")}
    return {name for name in has if has[name]}


def downgrade(earlier: str, current: str) -> str | None:
    """A warning, if the current server lacks the token or the TLS that the earlier one had."""
    if protections(earlier) <= protections(current):
        return None
    return (
        f"this node was served at {earlier}, and is now served at {current}. To keep it protected, "
        "give every job and server on the port the same token and TLS settings"
    )
