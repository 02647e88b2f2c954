"""Three ranks sleep for known times in each phase, and report the truth beside what was measured.

`torchrun --nproc-per-node 3 -m tests.integrations.slow_job FOLDER`
"""

import json
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard

import trainstat
from tests.integrations.programs.common import let_gloo_finish
from tests.integrations.timed import Parts, phases
from tests.support.scrape import collect
from trainstat.integrations.torch import instrument

PHASES = ("data", "forward", "backward", "optimizer", "other")
STEPS, BASE, EXTRA, SLOW_RANK = 3, 0.01, 0.25, 1


class Sleeper:
    def __init__(self, slow=None, base=BASE):
        self.slow, self.base, self.slept = slow, base, Counter()

    def __call__(self, phase):
        began = time.perf_counter()
        time.sleep(self.base + EXTRA * (phase == self.slow and distributed.get_rank() == SLOW_RANK))
        self.slept[phase] += time.perf_counter() - began


def measured(sleeper, steps):
    """The time of each phase over `steps`, after one step to warm up."""
    next(steps)
    distributed.barrier()
    sleeper.slept.clear()
    before, began = phases(), time.perf_counter()
    for _ in steps:
        pass
    distributed.barrier()  # what the slow rank lost in its last step, the others wait for here
    found = {phase: seconds - before.get(phase, 0) for phase, seconds in phases().items()}
    return {"slept": sleeper.slept, "found": found, "wall": time.perf_counter() - began}


def train(strategy, parts, steps=STEPS):
    model = parts.model()
    model.register_buffer("broadcast_by_ddp", torch.ones(1))
    if strategy != "plain":
        wrap = fully_shard if strategy == "fsdp" else torch.nn.parallel.DistributedDataParallel
        model = wrap(model)
    optimizer = parts.optimizer(instrument(model))
    for batch in trainstat.track(parts.loader(steps + 1)):
        model(batch).sum().backward()
        optimizer.step()
        parts.spend("other")
        yield


def exchange(how, group, parts):
    tensor, rank = torch.ones(1), distributed.get_rank()
    for _ in range(STEPS + 1):
        parts.spend("other")
        if how == "subgroup":
            distributed.all_reduce(tensor, group=group)
        elif rank == SLOW_RANK:
            distributed.send(tensor, 0), distributed.send(tensor, 2)
        else:
            distributed.recv(tensor, SLOW_RANK)
        yield


def pending(how, group):
    """What a rank shows while the slow one has not come, and what all show afterwards."""
    rank, tensor = distributed.get_rank(), torch.ones(1)
    store = distributed.distributed_c10d._get_default_store()

    def shown(expected):
        deadline = time.monotonic() + 60
        while (count := collect().value("rank_pending_collectives")) != expected:
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        return count

    def look():
        store.set(f"{how} {rank}", str(shown(1)))

    if rank == SLOW_RANK:
        seen = [float(store.get(f"{how} {other}")) for other in (0, 2)] + [shown(0)]
    else:
        seen = None
        threading.Thread(target=look).start()
    if how == "collective":
        distributed.all_reduce(tensor, group=group)
    elif how == "queued":
        work = distributed.all_reduce(tensor, group=group, async_op=True)
        while not work.is_completed():
            time.sleep(0.01)
    elif rank == SLOW_RANK:
        distributed.send(tensor, 0), distributed.send(tensor, 2)
    else:
        distributed.recv(tensor, SLOW_RANK)
    return {"during": seen, "after": shown(0)}


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    instrument()
    group, results = distributed.new_group([2, 1, 0]), {}
    for strategy in ("ddp", "fsdp"):
        for phase in PHASES:
            sleeper = Sleeper(phase)
            results[f"{strategy} {phase}"] = measured(sleeper, train(strategy, Parts(sleeper)))
    for how in ("subgroup", "send"):
        sleeper = Sleeper("other")
        results[f"{how} other"] = measured(sleeper, exchange(how, group, Parts(sleeper)))
    counts = {how: pending(how, group) for how in ("collective", "queued", "receive")}
    Path(sys.argv[1], f"{distributed.get_rank()}.json").write_text(json.dumps([results, counts]))
    distributed.barrier()
    let_gloo_finish()
    distributed.destroy_process_group()
