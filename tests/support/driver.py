"""NVIDIA's driver, as far as `nvml.c` stands in for it."""

import subprocess
from pathlib import Path

from tests.support import tool

LOST, NOT_SUPPORTED, BLOCKS = 15, 3, -1
POWER_CAP, HEAT = 0x04, 0x40


class Driver:
    def __init__(self, folder):
        self._folder, self.environment = folder, {"LD_LIBRARY_PATH": str(folder)}
        source, library = Path(__file__).with_name("nvml.c"), folder / "libnvidia-ml.so.1"
        flags = "-shared", "-fPIC", f'-DFOLDER="{folder}"'
        subprocess.run([tool("cc"), *flags, source, "-o", library], check=True)

    def set(self, uuid, errors=0, reasons=0, clock=1980, xid=0, code=0):
        (new := self._folder / "new").write_text(f"{errors} {reasons} {clock} {xid} {code}")
        new.replace(self._folder / uuid)
