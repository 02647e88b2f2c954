"""The name of the Kubeflow or JobSet job that this pod belongs to.

Neither puts it in a variable, but both build their pods' addresses from it.
"""

import os
import re

HOSTS_FILE = "/etc/hosts"
# A pod on the host's network has another first line, and its node's names.
_POD_HEADER = "# Kubernetes-managed hosts file."

# JOBSET-GROUP-0-0.SUBDOMAIN. Dashes in both names hide where the first ends, but the subdomain
# is the JobSet's name unless the user chose one. A TrainJob is a JobSet of the same name.
# A node or pod that is named after its IP address looks much the same.
_JOBSET_POD = r"(?!(ip-)?(\d+-){3}\d+\.)[^.]+-[^.]+-\d+-\d+\.(?P<job>[^.:]+).*"
_PYTORCHJOB_MASTER = r"(?P<job>.+)-master-0"
_PYTORCHJOB_WORKER = r"(?P<job>.+)-worker-\d+(:\d+)?"
# Addresses that all of a job's pods are given. torchrun may change MASTER_ADDR, so it is last.
_ADDRESSES = (
    ("PET_MASTER_ADDR", _JOBSET_POD),
    ("PET_MASTER_ADDR", _PYTORCHJOB_MASTER),
    ("PET_RDZV_ENDPOINT", _PYTORCHJOB_WORKER),
    ("MASTER_ADDR", _JOBSET_POD),
    ("MASTER_ADDR", _PYTORCHJOB_MASTER),
)
# Other pods can have such names too, so each counts only beside a variable that its kind has.
_OWN_NAMES = (("JOB_COMPLETION_INDEX", _JOBSET_POD), ("PET_NNODES", _PYTORCHJOB_WORKER))


def job_name() -> str | None:
    if "KUBERNETES_SERVICE_HOST" not in os.environ:
        return None
    for variable, pattern in _ADDRESSES:
        is_possible = pattern != _JOBSET_POD or "JOB_COMPLETION_INDEX" in os.environ
        if is_possible and (match := re.fullmatch(pattern, os.environ.get(variable, ""))):
            return match["job"]
    for variable, pattern in _OWN_NAMES:
        if variable in os.environ and (match := re.fullmatch(pattern, _own_name())):
            return match["job"]
    return None


def _own_name() -> str:
    """The pod's name with its subdomain, if it has one. `socket.getfqdn` could wait for DNS."""
    try:
        with open(HOSTS_FILE, encoding="ascii", errors="replace") as file:
            lines = file.read().partition("\n\n")[0].splitlines()  # then come the user's aliases
    except OSError:
        return ""
    fields = lines[-1].split() if lines[:1] == [_POD_HEADER] else []
    return fields[1] if len(fields) > 1 else ""
