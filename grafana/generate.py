"""Write the dashboards' JSON: `python grafana/generate.py [FOLDER]`."""

import json
import sys
from pathlib import Path

import internals
import overview
import run
from grafana_foundation_sdk.cog.encoder import JSONEncoder

if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent / "dashboards"
    for board in (overview.BOARD, run.BOARD, internals.BOARD):
        text = json.dumps(board, cls=JSONEncoder, indent=2, sort_keys=True)
        if board is not overview.BOARD:  # Grafana escapes only multi-valued variables for regexes
            for label in ("namespace", "run"):
                text = text.replace(f'{label}=~\\"${label}', f'{label}=\\"${label}')
        (folder / f"{board.uid}.json").write_text(text + "\n")
