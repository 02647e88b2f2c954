"""Slurm's lists of hosts, such as `node[01-16,20],login1`."""

import re
from itertools import islice, product

MAX_HOSTS = 4096
_ITEM = re.compile(r"(?:[^,\[]|\[[^\]]*\]?)+")
_RANGES = re.compile(r"\[([^\]:]*)\]")  # an IPv6 address has colons


def expand(text: str) -> list[str]:
    hosts: list[str] = []
    for item in _ITEM.findall(text):
        pieces = _RANGES.split(item)
        choices = [_numbers(x, text) if odd % 2 else [x] for odd, x in enumerate(pieces)]
        hosts += map("".join, islice(product(*choices), MAX_HOSTS + 1))
        if len(hosts) > MAX_HOSTS:
            raise ValueError(f"{text!r} is more than {MAX_HOSTS} hosts")
    return hosts


def _numbers(ranges: str, text: str) -> list[str]:
    numbers: list[str] = []
    for each in ranges.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", each)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"{text!r} is not a list of hosts such as node[01-16,20]")
        wanted = range(int(match[1]), int(match[2] or match[1]) + 1)[: MAX_HOSTS + 1]
        numbers += (str(number).zfill(len(match[1])) for number in wanted)
    return numbers
