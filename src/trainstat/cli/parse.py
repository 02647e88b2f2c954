import os
import sys
from collections import Counter
from collections.abc import Iterator

import click

from trainstat.text.parser import Parser
from trainstat.text.records import STATS, Event, Record

_MAX_REPORTS = 100
_PACKED = {
    b"\x1f\x8b\x08": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ\0": "xz",
    b"PK\x03\x04": "zip",
}


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--epochs", is_flag=True, help="Also print the profiling callback's epoch blocks.")
def parse(files: tuple[str, ...], epochs: bool) -> None:
    """Print the records in logs as JSON Lines. The FILE - is stdin.

    What was skipped, and why, goes to stderr. The status is 1 if a file could not be read.
    """
    records = blocks = faults = 0
    notes: Counter[str] = Counter()
    first: dict[str, str] = {}
    unread = False
    for path in files:
        where = "stdin" if path == "-" else click.format_filename(path)
        for events in _read(path):
            if isinstance(events, str):
                click.echo(f"trainstat: cannot read {where}: {events}", err=True)
                unread = True
                continue
            for event in events:
                if isinstance(event, Record):
                    if epochs or event.type in STATS:
                        sys.stdout.write(event.to_json() + "\n")
                        records += 1
                    else:
                        blocks += 1
                elif not event.fault:
                    notes[event.cause] += 1
                    first.setdefault(event.cause, f"{where}, line {event.line}")
                elif (faults := faults + 1) <= _MAX_REPORTS:
                    click.echo(f"{where}, line {event.line}: skipped {event.cause}", err=True)
            sys.stdout.flush()

    for cause, count in notes.items():
        more = f" (and {count - 1} more)" if count > 1 else ""
        click.echo(f"{first[cause]}{more}: {cause}", err=True)
    summary = f"{records} record{'' if records == 1 else 's'}, {faults} cut off or malformed"
    if faults > _MAX_REPORTS:
        summary += f" (the first {_MAX_REPORTS} are listed)"
    if blocks:
        summary += f"; epoch blocks, which --epochs prints: {blocks}"
    click.echo(summary, err=True)
    sys.exit(int(unread))


def _read(path: str) -> Iterator[list[Event] | str]:
    """The events of each read, and last the reason if the file could not be read to its end."""
    parser = Parser()
    try:
        with open(os.dup(0) if path == "-" else path, "rb", buffering=0) as file:
            data = file.read(1 << 18)
            for magic, packing in _PACKED.items():
                if data.startswith(magic):
                    yield f"it is a {packing} file; unpack it into `trainstat parse -`"
                    return
            while data:
                yield parser.feed(data)
                data = file.read(1 << 18)
    except OSError as error:
        yield error.strerror or str(error)
    yield parser.close()
