import threading

import pytest

import trainstat
from tests.support import wait_for
from tests.support.scrape import scrape
from trainstat.runtime import config


def test_an_argument_beats_a_variable_which_beats_the_default(monkeypatch):
    monkeypatch.setenv("TRAINSTAT_PORT", "1234")
    assert (config.endpoint(port=0).port, config.endpoint().port) == (0, 1234)
    monkeypatch.setenv("TRAINSTAT_PORT", "")
    assert config.endpoint().url() == "http://127.0.0.1:23640"


@pytest.mark.parametrize(
    ("setting", "value", "remedy"),
    [
        ("port", 70000, "1 to 65535"),
        ("port", "tcp://127.0.0.1:80", "1 to 65535"),
        ("port", True, "1 to 65535"),
        ("host", "", "1 to 1024 characters"),
        ("run", 5, "must be a string"),
        ("rank", -1, "0 or more"),
        ("serve", "yes", "process, thread, off"),
        ("linger", float("nan"), "0 or more"),
        ("directory", 5, "PathLike"),
        ("token_file", "/no/such/file", "No such file"),
        ("otlp_endpoint", "localhost:4318", "http://localhost:4318"),
    ],
)
def test_a_bad_argument_names_itself_and_the_remedy(setting, value, remedy):
    threads = threading.active_count()
    with pytest.raises(ValueError, match=f"^{setting}=.*{remedy}"):
        trainstat.start(**{setting: value})
    assert threading.active_count() <= threads


@pytest.mark.parametrize(
    ("variable", "value", "remedy"),
    [
        ("TRAINSTAT_PORT", "localhost:80", "1 to 65535"),
        ("TRAINSTAT_LINGER", "1m", "without a unit"),
        ("TRAINSTAT_DISABLED", "maybe", "true"),
        ("TRAINSTAT_TOKEN", "two words", "without spaces"),
    ],
)
def test_a_bad_variable_names_itself_and_the_remedy(monkeypatch, variable, value, remedy):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=f"^{variable}.*{remedy}"):
        trainstat.start()


@pytest.mark.parametrize("link", ["tcp://10.0.0.7:80", "udp://10.0.0.7:80", "sctp://[fd00::7]:80"])
def test_the_port_variable_of_a_kubernetes_service_is_ignored(monkeypatch, caplog, link):
    config.ignore.cache_clear()
    monkeypatch.setenv("TRAINSTAT_PORT", link)
    assert (config.endpoint(port=1234).port, caplog.messages) == (1234, [])
    assert config.endpoint().port == config.endpoint().port == config.DEFAULT_PORT
    (message,) = caplog.messages
    assert "ignoring TRAINSTAT_PORT: Kubernetes" in message


@pytest.mark.parametrize(
    "command", [["run", "true"], ["demo", "--duration", 0], ["serve", "--follow", "-"]]
)
@pytest.mark.full
def test_variables_of_other_programs_stop_no_command(jobs, port, command):
    job = jobs.command(
        "-c",
        "from trainstat import cli; from trainstat.runtime import config\n"
        f"config.DEFAULT_PORT = {port}; cli.main()",
        *command,
        TRAINSTAT_PORT="tcp://127.0.0.1:9",
        OTEL_EXPORTER_OTLP_ENDPOINT="collector",
    )
    if command[0] == "serve":
        job.process.stdin.close()
        wait_for(lambda: len(job.warnings()) >= 2 and scrape(port))
        job.process.terminate()
    assert job.end() == 0
    assert sum("ignoring" in line for line in job.warnings()) == 2


def test_a_bad_certificate_raises_at_once(tmp_path):
    (file := tmp_path / "cert.pem").write_text("not PEM")
    with pytest.raises(ValueError, match=r"cert\.pem.*PEM format"):
        trainstat.start(tls_cert=file)
    with pytest.raises(ValueError, match="needs its certificate"):
        trainstat.start(tls_key=file)


def test_a_port_given_by_position_is_refused():
    with pytest.raises(TypeError, match="by keyword"):
        trainstat.start(8000)


def test_the_token_is_read_as_editors_save_it_and_never_shown(tmp_path):
    (file := tmp_path / "token").write_bytes(b"\xef\xbb\xbfsesame\r\n")
    endpoint = config.endpoint(token_file=file)
    assert endpoint.token == "sesame"
    assert "sesame" not in repr(endpoint)
    file.write_text("\n")
    with pytest.raises(ValueError, match="must hold one token"):
        config.endpoint(token_file=file)
