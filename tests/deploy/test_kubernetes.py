import json
import secrets
import subprocess

import pytest
import trustme
import yaml

from tests.deploy.rules import GROUPS
from tests.support import ROOT, free_port, tool, wait_for
from tests.support.servers import Server
from trainstat.runtime import config, launcher


@pytest.fixture(scope="module")
def objects():
    built = subprocess.check_output([tool("kustomize"), "build", ROOT / "deploy/kubernetes"])
    return list(yaml.safe_load_all(built))


def only(objects, kind):
    (found,) = (each for each in objects if each["kind"] == kind)
    return found


@pytest.fixture
def kubectl(tmp_path):
    """Runs kubectl against a real API server on loopback, which has no nodes."""
    client, etcd_port, peer_port, port = tool("kubectl"), free_port(), free_port(), free_port()
    store, peer = (f"http://127.0.0.1:{each}" for each in (etcd_port, peer_port))
    etcd = [tool("etcd"), f"--data-dir={tmp_path / 'etcd'}", f"--initial-cluster=default={peer}"]
    etcd += [f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    etcd += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
    key, tokens, token = tmp_path / "key.pem", tmp_path / "tokens.csv", secrets.token_hex()
    trustme.CA().private_key_pem.write_to_path(key)
    tokens.write_text(f"{token},test,1,system:masters\n")
    server = [
        tool("kube-apiserver"),
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # which would refuse a loopback address
        f"--secure-port={port}",
        f"--cert-dir={tmp_path}",
        f"--token-auth-file={tokens}",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--service-account-issuer=test",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
    ]
    (tmp_path / "kubeconfig").touch()
    options = [f"--kubeconfig={tmp_path / 'kubeconfig'}", f"--cache-dir={tmp_path / 'cache'}"]
    options += [f"--server=https://127.0.0.1:{port}", f"--token={token}"]
    options += [f"--certificate-authority={tmp_path / 'apiserver.crt'}"]

    def run(*arguments, text=None):
        command = [client, *options, *arguments]
        return subprocess.run(command, input=text, capture_output=True, text=True)

    log = tmp_path / "apiserver.log"
    with (
        Server(etcd, etcd_port, tmp_path / "etcd.log", ready="/health"),
        log.open("w") as output,
        subprocess.Popen(server, stdout=output, stderr=output) as process,
    ):

        def ready():
            assert process.poll() is None, log.read_text()
            return run("get", "namespace", "default").returncode == 0

        try:
            wait_for(ready, timeout=120, interval=1)
            yield run
        finally:
            process.kill()


def test_an_api_server_accepts_the_manifests_under_the_restricted_pod_policy(objects, kubectl):
    # The policy answers a Job with warnings, which are errors below.
    policy = "pod-security.kubernetes.io/warn=restricted"
    assert kubectl("label", "namespace", "default", policy).returncode == 0
    built_in = [each for each in objects if "monitoring.coreos.com" not in each["apiVersion"]]
    arguments = "apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f", "-"
    result = kubectl(*arguments, text=yaml.safe_dump_all(built_in))
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("created (server dry run)") == len(objects) - 2


def test_the_rules_and_dashboards_are_the_shipped_ones(objects):
    advice = "run `python deploy/kubernetes/generate.py`"
    assert only(objects, "PrometheusRule")["spec"] == {"groups": GROUPS}, advice
    maps = [each for each in objects if "grafana_dashboard" in each["metadata"].get("labels", {})]
    mounted = {name: json.loads(text) for each in maps for name, text in each["data"].items()}
    files = (ROOT / "grafana/dashboards").iterdir()
    assert mounted == {file.name: json.loads(file.read_text()) for file in files}


def test_the_monitor_finds_the_sidecar_and_the_sidecar_finds_the_ranks(objects):
    monitor, pod = only(objects, "PodMonitor")["spec"], only(objects, "Job")["spec"]["template"]
    (sidecar,), (ranks,) = pod["spec"]["initContainers"], pod["spec"]["containers"]
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert sidecar["ports"] == [
        {"name": monitor["podMetricsEndpoints"][0]["port"], "containerPort": 23640}
    ]
    (mount,) = sidecar["volumeMounts"]
    for container in (sidecar, ranks):
        assert mount in container["volumeMounts"]
        assert {"name": "TRAINSTAT_DIR", "value": mount["mountPath"]} in container["env"]
        assert "runAsUser" not in container["securityContext"]
    assert pod["spec"]["shareProcessNamespace"] is True


def test_the_ranks_take_their_run_from_the_job_and_their_host_from_the_node(objects, monkeypatch):
    fields = {"metadata.labels['batch.kubernetes.io/job-name']": "bert", "spec.nodeName": "gpu-7"}
    (ranks,) = only(objects, "Job")["spec"]["template"]["spec"]["containers"]
    for variable in ranks["env"]:
        if source := variable.get("valueFrom"):
            monkeypatch.setenv(variable["name"], fields[source["fieldRef"]["fieldPath"]])
    found = launcher.resolve(*config.run_and_rank(None, None))
    assert (found.run, found.host) == ("bert", "gpu-7")


def test_the_job_runs_the_example_that_its_image_holds_under_trainstat(objects):
    (ranks,) = only(objects, "Job")["spec"]["template"]["spec"]["containers"]
    assert ranks["command"][:4] == ["trainstat", "run", "--", "torchrun"]
    (script,) = (word for word in ranks["command"] if word.endswith(".py"))
    assert f"COPY examples/train.py {script}\n" in (ROOT / "deploy/Dockerfile").read_text()
    assert "!examples/train.py" in (ROOT / ".dockerignore").read_text().split()
    assert "trainstat" not in (ROOT / "examples/train.py").read_text()
