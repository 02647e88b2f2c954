"""From histories to the document at `/status.json`."""
