"""Pods as the training operator, Kubeflow Trainer, JobSet and the kubelet set them up."""

import os
import socket

import pytest

from tests.support import free_port, wait_for
from tests.support.scrape import scrape
from trainstat.runtime import config, kubernetes
from trainstat.runtime.launcher import resolve

HOSTS = """\
# Kubernetes-managed hosts file{network}.
127.0.0.1\tlocalhost
fe00::2\tip6-allrouters
10.0.0.7\t{names}

# Entries added by HostAliases.
10.0.0.9\tother-node-0-0.other
"""
DOMAIN = "team.svc.cluster.local"
INDEXED = {"JOB_COMPLETION_INDEX": "1"}
ELASTIC = {"PET_NNODES": "2:4"}


@pytest.fixture
def run_in(monkeypatch, tmp_path):
    """The run of `train.py` in a pod with this name and these variables."""
    monkeypatch.setattr(kubernetes, "HOSTS_FILE", tmp_path / "hosts")

    def run_in(name, variables, *, host_network=False):
        names = f"{name}.{DOMAIN}\t{name.partition('.')[0]}" if "." in name else name
        network = " (host network)" if host_network else ""
        (tmp_path / "hosts").write_text(HOSTS.format(network=network, names=names))
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {"KUBERNETES_SERVICE_HOST": "10.0.0.1", **variables})
            return resolve(*config.run_and_rank(None, None), "train.py").run

    return run_in


# Each kind's pods, and the variables that they share.
JOBS = {
    "PyTorchJob": (["{}-master-0", "{}-worker-0"], {"MASTER_ADDR": "{}-master-0"}),
    "PyTorchJob under torchrun": (
        ["{}-master-0", "{}-worker-0"],
        {"PET_MASTER_ADDR": "{}-master-0", "MASTER_ADDR": "10.0.0.7"},
    ),
    "elastic PyTorchJob": (
        ["{}-worker-0", "{}-worker-12"],
        ELASTIC | {"PET_RDZV_ENDPOINT": "{}-worker-0:23456", "TORCHELASTIC_RUN_ID": "none"},
    ),
    "TrainJob": (
        ["{0}-node-0-0.{0}", "{0}-node-0-1.{0}"],
        INDEXED | {"PET_MASTER_ADDR": "{0}-node-0-0.{0}"},
    ),
    "JobSet with an address": (
        ["{0}-leader-0-0.{0}", "{0}-workers-0-1.{0}"],
        INDEXED | {"MASTER_ADDR": "{0}-leader-0-0.{0}"},
    ),
}
# Only their own names tell.
JOBS_WITHOUT_ADDRESS = {
    "JobSet": (["{0}-leader-0-0.{0}", "{0}-gpu-workers-2-11.{0}"], INDEXED),
    "elastic PyTorchJob with etcd": (
        ["{}-worker-0", "{}-worker-1"],
        ELASTIC | {"PET_RDZV_ENDPOINT": "etcd:2379"},
    ),
}


@pytest.mark.parametrize("job", ["bert", "bert-2", "my-worker-0", "a-master-0-0"])
@pytest.mark.parametrize("kind", JOBS | JOBS_WITHOUT_ADDRESS)
def test_every_pod_takes_its_jobs_name(run_in, kind, job):
    pods, variables = (JOBS | JOBS_WITHOUT_ADDRESS)[kind]
    variables = {name: value.format(job) for name, value in variables.items()}
    assert {run_in(pod.format(job), variables) for pod in pods} == {job}


@pytest.mark.parametrize("kind", JOBS | JOBS_WITHOUT_ADDRESS)
def test_on_the_hosts_network_the_nodes_name_is_not_taken_for_the_pods(run_in, kind):
    _, variables = (JOBS | JOBS_WITHOUT_ADDRESS)[kind]
    variables = {name: value.format("bert") for name, value in variables.items()}
    run = run_in("cluster-worker-3", variables, host_network=True)
    assert run == ("bert" if kind in JOBS else "train")


@pytest.mark.parametrize("variable", ["TRAINSTAT_RUN", "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID"])
def test_a_name_from_the_user_or_a_launcher_wins(run_in, variable):
    assert run_in("bert-worker-0", {"MASTER_ADDR": "bert-master-0", variable: "mine"}) == "mine"


@pytest.mark.parametrize(
    ("pod", "variables"),
    [
        ("notebook-0", {}),
        ("gpu-worker-0", {}),
        ("sweep-1-0.sweep", INDEXED),
        ("my-sweep-1-0", INDEXED),
        ("notebook-0", {"MASTER_ADDR": "cluster-worker-3"}),
        ("notebook-0", {"MASTER_ADDR": "gpu-rack-1-23.example"}),
        ("sweep-0", {"MASTER_ADDR": "ip-10-0-1-23.ec2.internal", **INDEXED}),
    ],
)
def test_other_pods_keep_the_scripts_name(run_in, pod, variables):
    assert run_in(pod, variables) == "train"


def test_outside_kubernetes_an_address_names_nothing(monkeypatch):
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "cluster-master-0"})
    assert resolve(None, None, "train.py").run == "train"


@pytest.mark.parametrize("content", [None, b"", b"\xff", b"# Kubernetes-managed hosts file.\n \n"])
def test_a_hosts_file_that_is_missing_or_spoilt_names_nothing(monkeypatch, tmp_path, content):
    monkeypatch.setattr(kubernetes, "HOSTS_FILE", tmp_path / "hosts")
    monkeypatch.setattr(os, "environ", {"KUBERNETES_SERVICE_HOST": "10.0.0.1", **INDEXED})
    if content is not None:
        (tmp_path / "hosts").write_bytes(content)
    assert kubernetes.job_name() is None


def test_the_host_is_the_machine_unless_a_node_is_named(monkeypatch):
    monkeypatch.setenv("TRAINSTAT_NODE_NAME", "")
    assert resolve(None, None).host == socket.gethostname()
    monkeypatch.setenv("TRAINSTAT_NODE_NAME", "gpu-7")
    assert resolve(None, None).host == "gpu-7"


def test_two_pods_on_one_node_each_serve_their_own_rank(jobs, port):
    ports = [port, free_port()]  # and they even share a directory
    pod = {"KUBERNETES_SERVICE_HOST": "10.0.0.1", "MASTER_ADDR": "bert-master-0"}
    for rank, own in enumerate(ports):
        code = "import time; trainstat.start(serve='thread'); trainstat.step(1); time.sleep(600)"
        jobs.script(code, RANK=rank, TRAINSTAT_PORT=own, TRAINSTAT_NODE_NAME="gpu-7", **pod)
    for rank, own in enumerate(ports):
        wait_for(lambda own=own: scrape(own).states())
        assert scrape(own).states() == {str(rank): "running"}
        assert scrape(own).value("rank_info", run="bert", host="gpu-7") == 1
