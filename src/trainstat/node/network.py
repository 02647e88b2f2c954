"""Containers that share a node directory but not a network each need a server of their own."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from trainstat.node import directory
from trainstat.node.locks import is_held
from trainstat.runtime.config import Endpoint

_UNKNOWN = "unknown"


def _ours() -> str:
    """A name for our network namespace. Only Linux has them."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return hashlib.sha256((boot + os.readlink("/proc/self/ns/net")).encode()).hexdigest()[:12]
    except OSError:
        return _UNKNOWN


def marker(path: Path) -> Path:
    """The file whose lock says that a server in our network has this node directory."""
    return path / f"{_ours()}.network"


def served_elsewhere(path: Path) -> bool:
    """Whether a server that a rank started in another network has this node directory."""
    ours = _ours()
    others = (file for file in _markers(path) if file.stem not in (ours, _UNKNOWN))
    return ours != _UNKNOWN and any(map(is_held, others))


def settle(endpoint: Endpoint) -> Endpoint:
    """Choose the usual node directory, or one for our network if another's server has that."""
    separate = replace(endpoint, network=_ours())
    in_use = any(map(is_held, _markers(directory.path_of(separate))))
    return separate if in_use or served_elsewhere(directory.path_of(endpoint)) else endpoint


def sweep(path: Path) -> None:
    """Delete the markers that killed servers have left."""
    for file in _markers(path):
        if not is_held(file):
            file.unlink(missing_ok=True)


def _markers(path: Path) -> list[Path]:
    with suppress(OSError):
        directory.check(path)
        return [*path.glob("*.network")]
    return []
