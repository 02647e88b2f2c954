"""Which calls outside `jit` are progress."""

from tests.integrations.jax.test_unchanged import run

IDLE = """
import itertools, time
from jax._src.api import _post_hook_state as hook
from trainstat.tracking.threads import POLL_SECONDS, local

def progress():
    return local.thread.word[local.thread.slot]

def repeat(action, until):
    for turn in itertools.takewhile(lambda _: not until(), itertools.count()):
        assert turn < 5000, action
        action()
        time.sleep(0.01)

def evaluate():  # all of it in C++
    return float(jnp.sum(jnp.tanh(batch @ w)))

def poll():
    return bool(jnp.all(flags > 0) | flags[0])

batch, flags = jnp.asarray(x), jnp.zeros(4, bool)
evaluate(), poll(), jitted(w, x)
stepped = progress()
repeat(evaluate, until=lambda: progress() > stepped)
"""
POLLS = """
evaluated = progress()
time.sleep(POLL_SECONDS)
poll()
assert progress() == evaluated
repeat(evaluate, until=lambda: progress() > evaluated)

repeat(lambda: jitted(w, x), until=lambda: hook.value is None)
jax.config.update("jax_debug_nans", True)
theirs = hook.value
time.sleep(2.5 * POLL_SECONDS)
assert hook.value is theirs
"""
CLOSES = """
import trainstat

assert hook.value is not None
trainstat.start().close()
repeat(poll, until=lambda: hook.value is None)
"""


def test_work_on_data_is_progress_and_polling_is_not(port):
    assert run(IDLE + POLLS, prefix=(), TRAINSTAT_INSTRUMENT="1") == (["traced"], "")


def test_closing_while_idle_takes_the_hook_away(port):
    assert run(IDLE + CLOSES, prefix=(), TRAINSTAT_INSTRUMENT="1")[0] == ["traced"]
