import json
import subprocess
import sys
from traceback import format_exception_only

import pytest

from trainstat.runtime import account, stacks


def caught(function):
    try:
        function()
    except BaseException as error:  # noqa: BLE001
        return error


@pytest.mark.parametrize(
    "function",
    [
        lambda: open("/no/such/image.png"),  # noqa: SIM115
        lambda: {}[7],
        lambda: b"\xff".decode(),
        lambda: json.loads("{"),
        subprocess.CompletedProcess("ffmpeg", 1).check_returncode,
    ],
)
def test_the_message_is_the_one_that_python_prints(function):
    error = caught(function)
    assert stacks.of_error(error).message == format_exception_only(error)[0].split(": ", 1)[1][:-1]


def test_no_code_of_the_job_is_run_for_a_message():
    calls = []

    class Loud(Exception):
        def __str__(self):
            calls.append(self)
            return ""

    messages = [stacks.of_error(error).message for error in (Loud("a"), ValueError("b", Loud()))]
    assert (messages, calls) == (["a", "b"], [])


def test_the_phase_travels_on_the_exception_also_behind_an_exit():
    error, request = ValueError(), SystemExit(1)
    assert stacks.of_error(error).phase is None
    vars(error)["_trainstat_phase"], request.__context__ = "forward", error
    assert account.traceback_of(account.of_error(request)).phase == "forward"


class Dataset:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 1

    def __getitem__(self, index):
        try:
            return self.cache[index]
        except AttributeError:
            return self.read()


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="the workers must be forked")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "read",
    [lambda: open("/no/such/image.png"), lambda: {}["label"], lambda: b"\xff".decode()],  # noqa: SIM115
)
def test_a_datasets_error_reads_the_same_with_and_without_workers(read):
    data = pytest.importorskip("torch.utils.data")
    loaders = (
        data.DataLoader(Dataset(read)),
        data.DataLoader(Dataset(read), num_workers=1, multiprocessing_context="fork"),
    )
    error = caught(read)
    expected = type(error).__name__, f"test_stacks.py:{read.__code__.co_firstlineno}", str(error)
    for loader in loaders:
        trace = stacks.of_error(caught(lambda: list(loader)))  # noqa: B023
        assert (trace.exception, trace.place(), trace.message) == expected
