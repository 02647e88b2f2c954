"""Module hooks that cannot fail, add nothing to a compiled graph and stay out of saved models."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from trainstat.integrations.torch.dynamo import never_compiled
from trainstat.store.faults import Faults

_TABLES = ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks")


class Hooks:
    """Hooks that come off together: on `remove`, after a fault, or once `alive` is false."""

    def __init__(self, faults: Faults, alive: Callable[[], bool]) -> None:
        self._faults, self._alive = faults, alive
        self._handles: list[RemovableHandle] = []
        self._failed = False

    def before(self, module: torch.nn.Module, action: Callable[..., None]) -> None:
        """Call `action(module, args, kwargs)` before each forward pass."""
        self._add(module, "register_forward_pre_hook", action, with_kwargs=True)

    def after(self, module: torch.nn.Module, action: Callable[..., None]) -> None:
        """Call `action(module, args, output)` after each forward pass."""
        self._add(module, "register_forward_hook", action)

    def guard(self, action: Callable[..., None]) -> Callable[..., None]:
        """`action` as a hook. It makes few calls: the model evicts our code from CPU caches."""
        alive = self._alive

        def hook(module: object, args: object = (), more: object = None) -> None:
            if is_dynamo_compiling():
                return  # so Dynamo, when it inlines this, finds nothing to put in the graph
            try:
                if alive() and not self._failed:
                    action(module, args, more)
                else:
                    self.remove()
            except Exception as error:  # noqa: BLE001
                self._fail(module, error)

        return never_compiled(hook, lambda same: same)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _add(
        self, module: torch.nn.Module, method: str, action: Callable[..., None], **options: bool
    ) -> None:
        if self._failed:
            return
        try:
            tables = [getattr(module, table) for table in _TABLES]
            # A loaded model's hooks have ids from another process, and ours must replace none.
            taken = (key + 1 for table in tables for key in table if isinstance(key, int))
            RemovableHandle.next_id = max([RemovableHandle.next_id, *taken])
            handle = getattr(module, method)(self.guard(action), **options)
            self._handles.append(handle)
            for table in tables:
                _hide(table, handle.id)
        except Exception as error:  # noqa: BLE001 (a ScriptModule takes no hooks)
            self._fail(module, error)

    def _fail(self, module: object, error: Exception) -> None:
        self._failed = True
        self.remove()
        message = f"cannot measure the forward pass of a {type(module).__name__}: {error!r}"
        self._faults.report("integration", message)


def _hide(table: OrderedDict[int, Any], key: int) -> None:
    """Keep a hook out of pickles, deep copies and TorchScript, which then need no trainstat.

    A forward pass reads the table's `items()`; those three read the methods overridden here. The
    table cannot be swapped for a subclass, as the handles of the user's hooks refer to it.
    """
    reference = weakref.ref(table)
    hidden = {key, *vars(table).get("_hidden", ())} & table.keys()

    def theirs() -> OrderedDict[int, Any]:
        return OrderedDict(item for item in (reference() or {}).items() if item[0] not in hidden)

    vars(table).update(
        _hidden=hidden,
        __reduce_ex__=lambda protocol: theirs().__reduce_ex__(protocol),
        values=lambda: theirs().values(),
    )
