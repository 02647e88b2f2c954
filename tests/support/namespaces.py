"""Jobs in namespaces of their own, as in a container."""

import shutil
import subprocess

import pytest


def unshare(*flags):
    """The start of a command that runs in new namespaces. Skips the test where it cannot."""
    command = ["unshare", *flags]
    if (
        not shutil.which("unshare")
        or subprocess.run([*command, "true"], capture_output=True).returncode
    ):
        pytest.skip(f"`{' '.join(command)}` does not work here")
    return command
