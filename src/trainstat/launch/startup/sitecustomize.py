"""Runs as each Python of a job starts, and loads trainstat if it ever imports torch or jax.

`trainstat run` puts this folder on PYTHONPATH. The file is also installed as `_trainstat_startup`,
for TRAINSTAT_INSTRUMENT=1. It may meet any Python and any environment, so it keeps to syntax that
Python 2 can read, and until one of those is there it imports only what is loaded already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any  # noqa: F401

_TOLD = "_TRAINSTAT_MISSING"  # keeps each rank and worker from saying it again
_THIS = "this or a newer version of trainstat"
_FRAMEWORKS = {
    "torch": ("PyTorch", "trainstat.integrations.automatic"),
    "jax": ("JAX", "trainstat.integrations.jax.automatic"),
}
_awaited = set(_FRAMEWORKS)


def _measure(name):
    # type: (str) -> None
    framework, module = _FRAMEWORKS[name]
    try:
        __import__(module, fromlist=["install"]).install()
    except Exception as error:  # noqa: BLE001
        if sys.stderr and not os.environ.get(_TOLD):
            os.environ[_TOLD] = "1"
            is_old = getattr(error, "name", None) == name
            sys.stderr.write(
                "trainstat: %s is not measured in %s: %r. Install %s there, or set "
                "TRAINSTAT_INSTRUMENT=0\n"
                % (framework, sys.executable, error, "a newer one" if is_old else _THIS)
            )


class _Loader:
    """Stands in for a framework's loader until the import begins, as `find_spec` does not."""

    def __init__(self, loader):
        # type: (Any) -> None
        self._loader = loader

    def __getattr__(self, name):
        # type: (str) -> Any
        return getattr(vars(self).get("_loader"), name)

    def exec_module(self, module):
        # type: (Any) -> None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _awaited.discard(module.__name__)
        _measure(module.__name__)


class _Finder:
    measures_torch = True  # by which every release knows this finder

    def find_spec(self, name, path=None, target=None):
        # type: (str, Any, Any) -> Any
        if name in _awaited and self.measures_torch:
            self.measures_torch = False  # another tool's finder may ask all the others, as we do
            try:
                for finder in sys.meta_path:
                    spec = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
                    if spec:
                        if hasattr(spec.loader, "exec_module"):
                            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                        return spec
            finally:
                del self.measures_torch
        return None


def _is_ours(finder):
    # type: (object) -> bool
    return hasattr(finder, "measures_torch")


def _says(variable, *words):
    # type: (str, str) -> bool
    return os.environ.get(variable, "").strip().lower() in words


if (
    sys.version_info >= (3, 5)
    and not _says("TRAINSTAT_INSTRUMENT", "0", "false", "no", "off")
    and not _says("TRAINSTAT_DISABLED", "1", "true", "yes", "on")
    and not any(map(_is_ours, sys.meta_path))
):
    sys.meta_path.insert(0, _Finder())

if __name__ == "sitecustomize":
    # Make way for the program's own sitecustomize. If it has none, Python expects this ImportError.
    # The folder stays in PYTHONPATH, for the processes that this one starts.
    _here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _here]
    _this = sys.modules.pop(__name__)  # Python 2 empties a module that nothing refers to
    __import__("sitecustomize")
