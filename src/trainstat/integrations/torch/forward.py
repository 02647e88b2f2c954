"""Each model's forward time, which shows a slow rank where DDP makes all step times equal."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from trainstat import catalog
from trainstat.integrations.torch.sites.forward import watched
from trainstat.store.store import Store

_WRAPPERS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_PATIENCE = 5  # backward passes, after which a model that was never seen is reported


def unwrapped(module: Any) -> Any:
    """The model inside DDP, DataParallel and `torch.compile`."""
    while True:
        children = module._modules
        if "_orig_mod" in children:
            module = children["_orig_mod"]
        elif "module" in children and isinstance(module, _WRAPPERS):
            module = children["module"]
        else:
            return module


class Model:
    """A model that a monitor watches."""

    def __init__(self, module: Any, name: str, on_call: Callable[..., None] | None) -> None:
        self.module, self.name, self.on_call = weakref.ref(module), name, on_call
        self.open = self.seen = False
        self.device = next((parameter.device.type for parameter in module.parameters()), None)


class ForwardTimes:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._models: dict[int, Model] = {}
        self._backward_passes = 0
        self.latest: str | None = None  # the name of the model that ran last
        self.device: str | None = None  # where the loss is, once there has been one

    def watch(self, module: Any, name: str, on_call: Callable[..., None] | None = None) -> None:
        """Time `module` as `name`, in place of an earlier model. `on_call` sees its arguments."""
        module = unwrapped(module)
        self._models = {key: model for key, model in self._models.items() if model.name != name}
        self._models[id(module)] = Model(module, name, on_call)
        self._backward_passes = 0
        watched.add(id(module))

    def find(self, module: Any) -> Model | None:
        model = self._models.get(id(module))
        return model if model and model.module() is module else None

    def close_all(self) -> None:
        for model in self._models.values():
            model.open = False

    def is_empty(self) -> bool:
        for model in self._models.values():  # noqa: SIM110 (it runs at every step)
            if model.module() is not None:
                return False
        return True

    def ran(self, model: Model, seconds: float) -> None:
        model.seen, self.latest = True, model.name
        # FSDP2 can keep the parameters on the CPU while the work is on a GPU.
        device = self.device or ("cuda" if torch.cuda.is_initialized() else model.device or "cpu")  # type: ignore[no-untyped-call]
        if device == "cpu":
            self.observe(seconds if seconds > 0 else 0.0)
        elif device != "cuda":  # the host might time only the launch of its kernels
            self._store.faults.warn(f"forward time is not measured on {device} devices")

    def observe(self, seconds: float) -> None:
        if self.latest:
            self._store.channel("update", self.latest).add({catalog.FORWARD_DURATION: (seconds,)})

    def backward(self) -> None:
        self._backward_passes += 1
        if self._backward_passes == _PATIENCE:
            for model in self._models.values():
                if not model.seen and model.module() is not None:
                    self._store.faults.warn(
                        f"the model {model.name!r} has no forward time, since it was not called "
                        "with gradients outside compiled code. If it is part of a compiled "
                        "module, pass that to instrument()"
                    )
