"""Print one part's rows: `python -m benchmarks.part NAME FOLDER`."""

import importlib
import sys
from pathlib import Path

if __name__ == "__main__":
    name, folder = sys.argv[1:]
    for row in importlib.import_module(f"benchmarks.{name}").rows(Path(folder)):
        print(row, flush=True)
