"""Prints what it can see of PyTorch's functions. Those to look at are listed in `wrapped.json`.

If that file is missing, they are the ones that something has wrapped.
"""

import gc
import importlib
import inspect
import json
import operator
import pickle
import sys
import warnings
import weakref
from pathlib import Path
from types import FunctionType

import torch
from torch import distributed, nn

OPTIONAL = (
    *("torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.pipelining"),
    *("torch.distributed.tensor.parallel", "safetensors.torch", "accelerate"),
    *("transformers.trainer", "lightning.pytorch"),
)


def wrapped():
    for name, module in [*sys.modules.items()]:
        members = [("", module)] if not name.startswith("trainstat") else []
        members += [(f"{key}.", it) for key, it in vars(module).items() if type(it) is type]
        for prefix, owner in members:
            for key, function in vars(owner).items():
                is_function = type(function) is FunctionType and "trainstat" not in name
                if is_function and "trainstat" in Path(function.__code__.co_filename).parts:
                    yield name, prefix + key


def looks(function):
    is_python = type(inspect.unwrap(function)) is FunctionType
    return is_python and [*inspect.signature(function).parameters], function.__doc__


def pickles(function):
    try:
        return pickle.loads(pickle.dumps(function)) is function
    except (pickle.PicklingError, AttributeError, TypeError):
        return False


def warned(action):
    """Each warning, with its line if that is one of this program's."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [(w.filename == __file__ and w.lineno, str(w.message)[:40]) for w in caught]


class Warns(nn.Linear):
    def forward(self, x):
        for level in range(1, 7):
            warnings.warn(f"level {level}", stacklevel=level)
        return super().forward(x)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.forward(torch.ones(3)).detach()

    def __reduce__(self):
        self[0]
        return int, ()


class Rows(Warns):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return [super().__getitem__(index).expand(2, 3)]


class Saves(nn.Module):
    def forward(self, x, debug: bool = False):
        if debug:
            torch.save(x, "x.pt")
        return x + 1


def differentiates(x):
    (x * x).sum().backward()
    return x.grad + 1


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for (batch,) in torch.utils.data.DataLoader(Rows(3, 1)):
        model(batch[0]).sum().backward()
        optimizer.step()


def is_freed(use):
    tensor = torch.ones(3, requires_grad=True) * 2
    storage = weakref.ref(tensor.untyped_storage())
    gc.disable()
    use(tensor)
    del tensor
    return storage() is None


for name in OPTIONAL:
    if importlib.util.find_spec(name.partition(".")[0]):
        importlib.import_module(name)
listed = Path("wrapped.json")
if not listed.exists():
    listed.write_text(json.dumps([*wrapped()]))
model = Warns(3, 1)
x, fresh = (torch.ones(2, 3, requires_grad=True) for _ in range(2))
functions = {
    f"{module}:{path}": operator.attrgetter(path)(importlib.import_module(module))
    for module, path in json.loads(listed.read_text())
}
seen = {
    "functions": {name: looks(function) for name, function in functions.items()},
    "pickled": [name for name, function in functions.items() if pickles(function)],
    "warnings": {
        "a module": warned(lambda: model(x).sum().backward()),
        "a layer": warned(lambda: nn.Sequential(model)(x)),
        "a loader": warned(lambda: [*torch.utils.data.DataLoader(model)]),
        "saving": warned(lambda: torch.save(model, "saved")),
        "usual steps": warned(lambda: train(model)),
        "clipping": warned(lambda: nn.utils.clip_grad_norm_((p for p in ()), 1.0)),
        "backward": warned(lambda: (x * x).sum().backward(create_graph=True)),
        "tracing": warned(lambda: torch.jit._trace.trace(differentiates, fresh, check_trace=False)),
        "a group": warned(
            lambda: distributed.init_process_group(
                "gloo", store=distributed.HashStore(), rank=0, world_size=1
            )
        ),
    },
    "scripted": torch.jit._script.script(Saves()).code,
    "freed": {
        "scaled": is_freed(torch.amp.GradScaler("cpu").scale),
        "a model's input": is_freed(nn.Linear(3, 1)),
        "a loss": is_freed(lambda tensor: tensor[0].backward()),
        "a batch": is_freed(lambda t: [*torch.utils.data.DataLoader([t], batch_size=None)]),
        "saved": is_freed(lambda tensor: torch.save(tensor, "saved")),
    },
}
Path(sys.argv[1]).write_text(json.dumps(seen))
distributed.destroy_process_group()
