"""Print the table of docs/performance.md, or the parts of it named as arguments."""

import importlib
import logging
import os
import platform
import sys
import tempfile
from pathlib import Path

PARTS = ("recording", "scraping", "scan", "training", "accuracy", "footprint", "growth", "cluster")
PARTS += ("rules",)

if unknown := set(sys.argv[1:]) - set(PARTS):
    sys.exit(f"no benchmark {', '.join(unknown)}; choose from {', '.join(PARTS)}")
logging.getLogger("trainstat").setLevel(logging.WARNING)
print(f"Python {platform.python_version()}, {os.cpu_count()} cores, {platform.machine()}\n")
print("| Work | trainstat | Peer | Result | Target | |\n|---|---|---|---|---|---|")
for part in sys.argv[1:] or PARTS:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.update(TRAINSTAT_DIR=folder, TRAINSTAT_LINGER="0")
        for row in importlib.import_module(f"benchmarks.{part}").rows(Path(folder)):
            print(row, flush=True)
