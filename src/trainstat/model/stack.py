"""Where a rank's training thread stands, or where it failed. Never the values of variables."""

from msgspec import Struct


class Frame(Struct, frozen=True):
    file: str
    line: int
    function: str
    library: bool  # in the standard library or an installed package, and not the job's own code


class Stack(Struct, frozen=True):
    frames: tuple[Frame, ...]  # the outermost first, as in a traceback
    exception: str | None = None  # its type, if this is the traceback of a failure
    message: str | None = None  # served only on loopback or with a token
    phase: str | None = None  # the innermost that the exception left

    def place(self) -> str | None:
        """The innermost line of the job's own code, or else of any, such as `model.py:88`."""
        own = [frame for frame in self.frames if not frame.library] or self.frames
        return f"{own[-1].file.rpartition('/')[2]}:{own[-1].line}" if own else None
