"""The internal interface of a registry: sources write to a `Store`, and outputs read from it."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from trainstat.adapters import ADAPTERS, Adapter
from trainstat.model.labels import as_label
from trainstat.model.values import Changes, Values, merge
from trainstat.runtime import clock, process
from trainstat.stats import Stats
from trainstat.store.channel import Channel
from trainstat.store.faults import Faults
from trainstat.store.watchers import Watchers

Part = TypeVar("Part")

MAX_NAMES = 1024
RANK = ""  # the name under which metrics without a `name` label are kept

# The channel of every name that is refused.
DISCARD = Channel(Adapter(lambda items, memo: ({}, None), batch_size=1))


class _Parts(dict[Any, Any]):
    def __init__(self, store: "Store") -> None:
        self._store = weakref.ref(store)

    def __missing__(self, kind: Any) -> Any:
        return self.setdefault(kind, kind(self._store()))


class Store:
    """Totals by name. Nothing here takes a lock, apart from the watchers."""

    def __init__(self) -> None:
        self._reset()
        _stores.add(self)

    @staticmethod
    def all() -> list["Store"]:
        return [*_stores]

    def record(self, stats: Stats, name: str) -> None:
        for kind in type(stats).__mro__:
            if kind in ADAPTERS:
                return self.channel(kind, as_label(name, "name")).add(stats)
        raise TypeError(
            "record() takes a MemoryPoolStats, GcStats, OptimizationStats, GraphFreezingStats or "
            f"ProfilingStats, not a {type(stats).__name__}"
        )

    def update(self, name: str, changes: Changes) -> None:
        """Change metrics that no stats type carries."""
        self.channel("update", name).add(changes)

    def drop_gauges(self, kind: type, name: str) -> None:
        if channel := self.channels[kind].get(name):
            channel.drop_gauges()

    def channel(self, kind: type | str, name: str) -> Channel:
        """Where to add the items of one of `ADAPTERS`. `remove` and `clear` replace it."""
        channels = self.channels[kind]
        if channel := channels.get(name):
            return channel
        # A spawned worker runs the top level of its parent's script again, which would record
        # everything there a second time.
        if process.is_importing_script() or not self.admit(name):
            return DISCARD
        return channels.setdefault(name, Channel(ADAPTERS[kind]))

    def admit(self, name: str) -> bool:
        """Whether `name` is within the limit. If so, it now counts towards it."""
        if name == RANK or name in self._names:
            return True
        if len(self._names) < MAX_NAMES:
            self._names.add(name)
            return True
        self.faults.count("name_limit")
        self._refused = name  # logged by `read`, since logging takes locks
        return False

    def part(self, kind: Callable[["Store"], Part]) -> Part:
        """The one `kind(self)` of this store. In it a higher layer keeps what `clear` must drop."""
        part: Part = self.parts[kind]
        return part

    def read(self) -> dict[str, Values]:
        """Every name's values, with all that was recorded before this call."""
        if self._refused:
            self.faults.warn(
                f"dropped {self._refused!r}, and will drop other new names: the limit is "
                f"{MAX_NAMES}. Keep ids and step numbers out of names, or remove() old ones",
                key="name_limit",
            )
        names: dict[str, Values] = {}
        for read in [*self.sources]:
            for name, values in read().items():
                merge(names.setdefault(name, {}), values)
        for channels in self.channels.values():
            for name, channel in {**channels}.items():  # not `copy`: see `Channel.fold`
                merge(names.setdefault(name, {}), channel.read())
                for problem in channel.problems():
                    message = f"dropped a value of {name!r} that cannot be counted: {problem}"
                    self.faults.report("internal", message, key=("dropped", name))
        return names

    def refresh(self, *, final: bool = False) -> None:
        """For `flush` and `close`, which the program calls on a thread that may use its devices."""
        for refresher in reversed(self.refreshers):
            try:
                refresher(final)
            except Exception as error:  # noqa: BLE001
                self.faults.report("integration", f"cannot read the latest values: {error!r}")

    def remove(self, name: str) -> None:
        self.watchers.remove(name)
        for channels in self.channels.values():
            channels.pop(name, None)
        self._names.discard(name)

    def clear(self) -> None:
        self.watchers.remove()
        closers = self.closers
        self._reset()
        for close in closers:
            close()

    def __reduce__(self) -> str | tuple[Any, ...]:
        # Whatever holds a store can be sent to another process, which starts with no totals.
        return "DEFAULT" if self is DEFAULT else (Store, ())

    def __deepcopy__(self, memo: object) -> "Store":
        return self

    def _reset(self) -> None:
        """Start empty, touching no lock: after a fork, another thread may have held it."""
        self.generation = object()  # keep it, to learn later whether the store was cleared
        self.born = clock.monotonic()  # when the rank's life began
        self.faults = Faults()
        self.watchers = Watchers(self.record, self.drop_gauges, self.faults)
        self.channels: dict[type | str, dict[str, Channel]] = {kind: {} for kind in ADAPTERS}
        self.parts = _Parts(self)
        # Each gives values by name that are worked out when read. It must not block.
        self.sources: list[Callable[[], dict[str, Values]]] = []
        # Each records what can be read only on the training thread, the latest added first.
        self.refreshers: list[Callable[[bool], object]] = []
        self.closers: list[Callable[[], None]] = []  # called once the store is cleared
        self._names: set[str] = set()
        self._refused = ""


_stores: weakref.WeakSet[Store] = weakref.WeakSet()
DEFAULT = Store()
DEFAULT.born -= process.age()


def _empty_in_child() -> None:
    for store in _stores:
        store._reset()


process.in_forked_child(_empty_in_child)
