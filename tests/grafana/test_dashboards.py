import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.deploy.programs import demo
from tests.deploy.test_rules import unknown_metrics
from tests.grafana.boards import BOARDS, PANELS, ask, offered
from tests.support import ROOT, free_port, wait_for
from tests.support.jobs import Jobs
from tests.support.servers import prometheus

# These need a fault, an alert or a GPU, which test_answers.py makes up.
MADE_UP = re.compile(r"[Ff]indings|Alerts|Firing alerts|Odd ranks|GPU")
INTERVAL = 4

each_board = pytest.mark.parametrize("board", BOARDS.values(), ids=BOARDS)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A Prometheus that scrapes a run of four ranks.

    Two are the demo's, and the second misses its pool. The third trains with PyTorch, for the
    metrics that only it gives. The fourth has ended.
    """
    folder, port = tmp_path_factory.mktemp("dashboards"), free_port()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINSTAT_DIR", str(folder / "node"))
        with prometheus(folder, [port]) as server, Jobs(folder) as jobs:
            settings = {"TRAINSTAT_PORT": port, "TRAINSTAT_RUN": "demo"}
            jobs.command(Path(__file__).with_name("pytorch_rank.py"), TRAINSTAT_RANK=2, **settings)
            jobs.script("trainstat.start(); trainstat.step(1)", TRAINSTAT_RANK=3, **settings)
            with demo("--port", port, "--run", "demo", "--ranks", 2, "--spike-after", 1):
                stepping = "count(count by (rank) (trainstat_training_samples_total))"
                wait_for(lambda: server.query(stepping + " >= 3"), timeout=240, interval=1)
                yield server
    shutil.rmtree(folder / "node", ignore_errors=True)  # so that the on-demand server leaves


def now(server, target, run="demo"):
    return ask(server, target, time.time(), interval=INTERVAL, run=run)


def test_the_json_is_current(tmp_path):
    subprocess.run([sys.executable, ROOT / "grafana/generate.py", tmp_path], check=True)
    generated = {file.stem: json.loads(file.read_text()) for file in tmp_path.iterdir()}
    assert generated == BOARDS, "run `make generate`"


@each_board
def test_every_metric_named_is_in_the_catalogue_and_none_is_recorded(board):
    assert not unknown_metrics(json.dumps(board))
    assert "trainstat:" not in json.dumps(board)


@each_board
def test_links_lead_to_both_other_dashboards_and_nowhere_else(board):
    def targets(part):
        return set(re.findall(r"/d/([\w-]+)", json.dumps(part)))

    assert targets(board["links"]) == BOARDS.keys() - {board["uid"]}
    assert targets(board) <= BOARDS.keys()


def test_every_panel_has_a_description_a_unit_and_the_chosen_data_source():
    for name, panel in PANELS.items():
        assert panel["description"].endswith("."), name
        assert panel["type"] == "table" or panel["fieldConfig"]["defaults"]["unit"], name
        for part in (panel, *panel["targets"]):
            assert part["datasource"] == {"type": "prometheus", "uid": "${datasource}"}, name


@each_board
def test_no_link_is_hidden_in_the_controls_menu(board):
    assert "inControlsMenu" not in json.dumps(board)


@pytest.mark.parametrize("title", [title for title in PANELS if not MADE_UP.search(title)])
def test_every_query_gets_data_from_real_ranks_of_its_run_and_from_no_other(server, title):
    for target in PANELS[title]["targets"]:
        if re.search(r"DCGM_|reason!~", target["expr"]):  # a GPU, or a failure
            continue
        series = wait_for(lambda target=target: now(server, target), timeout=240, interval=0.5)
        assert not now(server, target, run="another")
        for label in re.findall(r"{{(\w+)}}", target["legendFormat"]):
            assert label == "namespace" or all(label in each["metric"] for each in series)


def test_the_open_rows_of_internals_have_data_for_the_demo_alone(server):
    panels = BOARDS["trainstat-internals"]["panels"]
    for target in (target for panel in panels for target in panel.get("targets", [])):
        demo_only = target | {"expr": target["expr"].replace("$rank", "0|1")}
        assert wait_for(lambda target=demo_only: now(server, target), timeout=120, interval=0.5)


@each_board
def test_variables_offer_the_runs_values(server, board):
    source, *variables = board["templating"]["list"]
    assert (source["name"], source["type"]) == ("datasource", "datasource")

    by_name = {each["name"]: each for each in variables}
    assert by_name.keys() == {"namespace", "run", "rank", "name"}

    def values(name):
        return offered(server, by_name[name], run="demo")

    assert (values("namespace"), values("run")) == (set(), {"demo"})
    wait_for(lambda: values("rank") == set("0123"), timeout=240, interval=0.5)
    assert ("host" if board["uid"].endswith("internals") else "train") in values("name")


def test_the_worst_pool_is_the_spiking_one(server):
    def worst():
        rows = now(server, PANELS["overview table: Pool misses"]["targets"][0])
        return rows and max(rows, key=lambda row: float(row["value"][1]))["metric"]["rank"]

    wait_for(lambda: worst() == "1", timeout=120, interval=0.5)
