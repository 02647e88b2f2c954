"""Having the Python programs that a command starts measure themselves."""

import os
from pathlib import Path

_STARTUP = str(Path(__file__).with_name("startup"))


def environment(instrument: bool) -> dict[str, str]:
    """The variables to add to the command's.

    PYTHONPATH reaches an environment that lacks trainstat, where the job can then say so. The
    variable still works after a script has set PYTHONPATH anew.
    """
    if not instrument:
        return {"TRAINSTAT_INSTRUMENT": "0"}
    theirs = os.environ.get("PYTHONPATH")
    path = f"{_STARTUP}{os.pathsep}{theirs}" if theirs else _STARTUP
    return {"TRAINSTAT_INSTRUMENT": "1", "PYTHONPATH": path}
