"""A process's cgroups, of version 1 or 2."""

import os
from contextlib import suppress

from trainstat.runtime import procfs


def folders(pid: int | str = "self", proc: str = "/proc", controller: str = "memory") -> list[str]:
    """The process's cgroup and those above it, as far up as they are mounted here."""
    from pathlib import PurePosixPath  # here, to keep `import trainstat` quick

    try:
        memberships = os.fsdecode(procfs.read(f"{proc}/{pid}/cgroup")).splitlines()
        mounts = os.fsdecode(procfs.read(f"{proc}/self/mountinfo")).splitlines()
    except OSError:
        return []
    paths: dict[str, PurePosixPath] = {}
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    kind, own = "cgroup" if controller in paths else "cgroup2", paths.get(controller, paths.get(""))
    for mount in mounts:
        fields = mount.split()
        root, point, options = fields[3], PurePosixPath(fields[4]), fields[-1].split(",")
        controls = fields[-3] == kind and (kind == "cgroup2" or controller in options)
        if controls and own and own.is_relative_to(root) and ".." not in own.parts:
            inside = own.relative_to(root)
            return [str(point / folder) for folder in (inside, *inside.parents)]
    return []


def memory_limit(folders: list[str]) -> int:
    """The tightest limit of these cgroups, or else the machine's memory."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in folders:
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # of the other version, or "max"
                limits.append(int(procfs.read(f"{folder}/{name}")))
    if folders:
        with suppress(OSError, KeyError):  # version 1 also tells of cgroups that are not mounted
            limits.append(procfs.numbers(f"{folders[0]}/memory.stat")[b"hierarchical_memory_limit"])
    return min(limits)


def limited_cpu_counters() -> list[str]:
    """The `cpu.stat` of each of our cgroups that has a CPU limit."""
    files = []
    for folder in folders(controller="cpu"):
        with suppress(OSError):
            if procfs.numbers(file := f"{folder}/cpu.stat").get(b"nr_periods"):
                files.append(file)
    return files


def kill_counter(folders: list[str]) -> str:
    """The nearest file that counts out-of-memory kills."""
    names = ("memory.events", "memory.oom_control")
    files = (f"{folder}/{name}" for folder in folders for name in names)
    return next(filter(os.path.exists, files), "/proc/vmstat")


def kills(counter: str) -> int | None:
    try:
        return procfs.numbers(counter).get(b"oom_kill")
    except OSError:
        return None
