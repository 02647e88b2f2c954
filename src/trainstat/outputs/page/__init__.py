"""The status page. Its files are joined into one document, which asks only for `/status.json`."""

import json
from pathlib import Path

from trainstat import catalog
from trainstat.diagnosis.nonfinite import LOSS_KEY
from trainstat.model.finding import SEVERE

_SCRIPTS = ("dom", "format", "parts", "chart", "tables", "ranks", "findings", "run", "main")


def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


_CONSTANTS = (
    f"const SEVERE = {json.dumps(SEVERE)};\n"
    f"const LOSS_KEY = /{LOSS_KEY.pattern}/i;\n"
    f"const ERROR_KINDS = {json.dumps(catalog.ERROR_KINDS | catalog.SERVER_ERROR_KINDS)};\n"
)

PAGE = (
    _read("page.html")
    .replace("/* style */", _read("theme.css") + _read("layout.css"))
    .replace("/* script */", _CONSTANTS + "".join(_read(f"{name}.js") for name in _SCRIPTS))
    .encode()
)
