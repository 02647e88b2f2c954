"""What the page and the terminal call a finding's cause: in a live run, and in an ended one."""

NAMES = {
    "crash": ("crash", "crashed"),
    "hang": ("hang", "hung"),
    "silent": ("silent", "went silent"),
    "nonfinite": ("NaN or infinity", "had NaN or infinity"),
    "no_updates": ("no updates", "made no updates"),
    "input_bound": ("waiting for data", "waited for data"),
}


def name(cause: str, *, past: bool = False) -> str:
    words = cause.replace("_", " ")
    return NAMES.get(cause, (words, f"had a {words}"))[past]
