"""What may be a label value."""

MAX_LENGTH = 1024


def as_label(value: object, what: str) -> str:
    """Return `value` as text that every output can encode, or raise an error that names `what`."""
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {value!r}; convert it with str()")
    if not 0 < len(value) <= MAX_LENGTH:
        raise ValueError(f"{what} must have 1 to {MAX_LENGTH} characters, not {len(value)}")
    # File names and the environment can hold lone surrogates, which UTF-8 cannot.
    return value.encode(errors="backslashreplace").decode()
