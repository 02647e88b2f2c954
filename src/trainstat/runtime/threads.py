"""The threads that we run inside a job."""

import signal


def block_sigpipe() -> None:
    """For this thread and those it starts: a peer that hangs up must not kill the job.

    Python ignores the signal, but programs that write to pipes often restore its default.
    """
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
