"""When to push, when to try again, and what to say when a push is not delivered."""

import itertools
import random
from collections.abc import Callable
from contextlib import suppress
from queue import Empty
from time import monotonic

from opentelemetry import context
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
    ExportMetricsServiceResponse,
)

from trainstat.outputs.otlp_config import Target, without_secrets
from trainstat.outputs.otlp_transport import NotDelivered, one_line
from trainstat.runtime.threads import SimpleQueue, take
from trainstat.store.faults import Faults
from trainstat.store.worker import Ticket, Worker

Send = Callable[[Target, ExportMetricsServiceRequest], ExportMetricsServiceResponse]

_FIRST_PUSH_SECONDS = 1.0
_FIRST_PAUSE_SECONDS = 0.25
_RETRY_SECONDS = 30.0  # after which a push counts as failed, however long its timeout
_LAST_RETRY_SECONDS = 1.5  # the same for the last push, which the end of the program waits for
_MAX_QUIET_SECONDS = 3600.0

_jitter = random.SystemRandom()  # the module's own generator is the job's, and seeded


class Pusher(Worker):
    """Pushes now and then, on request, and a last time. Subclasses say what."""

    gives_way = True

    def __init__(self, target: Target, faults: Faults) -> None:
        super().__init__("otlp", faults)
        self.interval = min(_FIRST_PUSH_SECONDS, target.interval)
        self._target, self._send = target, _transport(target)
        self._where = without_secrets(target.url)
        self._quiet_until = 0.0  # the receiver has asked for no push before this
        self._failures = 0  # tries in a row
        self._warned = False  # of those failures
        self._news: SimpleQueue[None] = SimpleQueue()  # an item ends a pause between tries
        self._is_ending = False
        self._ended: Ticket | None = None
        self._closer = _Closer(self.faults, self._push_last)

    def try_once(self, *, last: bool) -> None:
        """`deliver` whatever is due."""
        raise NotImplementedError

    def outlook(self, failure: NotDelivered) -> str:
        """For a warning: what the failure costs."""
        raise NotImplementedError

    def start(self) -> None:
        super().start()
        self._closer.start()

    def request(self, *, last: bool = False) -> Ticket:
        self._news.put(None)
        if not last:
            return super().request()
        self._is_ending = True  # first, or the thread would push once more when it wakes
        self._ended = super().request(last=True)
        return _Watched(self._closer.request(last=True), self._warn_unconfirmed)

    def job(self) -> bool:
        return not self._is_ending and self._push(last=False)

    def _push_last(self) -> bool:
        if self._ended:
            self._ended.wait(monotonic() + 0.5)  # so that older values do not arrive after these
        return self._push(last=True)

    def _push(self, *, last: bool) -> bool:
        """Try until the values are delivered, time is up or a newer push is requested."""
        while self._interrupted(0):
            pass
        patience = _LAST_RETRY_SECONDS if last else _RETRY_SECONDS
        deadline = monotonic() + min(patience, self._target.timeout)
        pause = self._quiet_until - monotonic()
        for attempt in itertools.count():
            if pause > 0 and (monotonic() + pause > deadline or self._interrupted(pause)):
                break
            try:
                self.try_once(last=last)
            except NotDelivered as failure:
                self._quiet_until = monotonic() + min(failure.after, _MAX_QUIET_SECONDS)
                if self._is_ending and not last:
                    return False  # the last push has taken over
                backoff = _FIRST_PAUSE_SECONDS * 2**attempt * _jitter.uniform(0.8, 1.2)
                pause = max(backoff, failure.after)
                # What one prompt retry mends is not worth a line in the job's log.
                prompt = failure.retry and pause <= min(1.0, deadline - monotonic())
                self._failures += 1
                if self._failures > 1 or not prompt:
                    self._warn(failure)
                if not failure.retry:
                    break
            else:
                self._failures, self._warned = 0, False
                return True
        self.faults.count("otlp")
        return False

    def _interrupted(self, seconds: float) -> bool:
        with suppress(Empty):
            take(self._news, seconds)
            return True
        return False

    def deliver(self, request: ExportMetricsServiceRequest) -> None:
        self.interval = self._target.interval
        # As the SDK's own reader does, so that an instrumented HTTP client does not trace this.
        token = context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
        try:
            partial = self._send(self._target, request).partial_success
        except NotDelivered:
            raise
        except Exception as error:  # noqa: BLE001 (a certificate that has gone, or a provider's own)
            raise NotDelivered(type(error).__name__, str(error)) from None
        finally:
            context.detach(token)
        if rejected := partial.rejected_data_points:
            detail = f"{rejected} of them: {partial.error_message or 'no reason given'}"
            raise NotDelivered("the receiver rejected data points", detail, arrived=True)
        if partial.error_message:
            message = f"{self._where} took the push, and says: {one_line(partial.error_message)}"
            self.faults.warn(message, key="otlp advice")

    def _warn(self, failure: NotDelivered) -> None:
        self._warned = True
        pause = f" It asks for a pause of {failure.after:.0f} s." if failure.after else ""
        message = f"cannot push to {self._where}: {failure}.{pause} {self.outlook(failure)}"
        self.faults.warn(message, key=("otlp", failure.cause))

    def _warn_unconfirmed(self) -> None:
        if not self._warned:
            self.faults.warn(f"cannot push to {self._where}: no answer in time to the last values")


class _Closer(Worker):
    """A thread for the last push alone, which must not wait behind a request that hangs.

    It starts with the other, since Python may refuse to start one while it shuts down.
    """

    def __init__(self, faults: Faults, push: Callable[[], bool]) -> None:
        super().__init__("otlp-last", faults)
        self._push = push

    def job(self) -> bool:
        return self._push()


class _Watched(Ticket):
    """Another ticket, and what to call if waiting for it is in vain."""

    def __init__(self, ticket: Ticket, failed: Callable[[], None]) -> None:
        super().__init__(last=ticket.last)
        self._ticket, self._failed = ticket, failed

    def wait(self, deadline: float) -> bool:
        if not (succeeded := self._ticket.wait(deadline)):
            self._failed()
        return succeeded


def _transport(target: Target) -> Send:
    if target.protocol != "grpc":
        from trainstat.outputs import otlp_http

        return otlp_http.send
    try:
        from trainstat.outputs import otlp_grpc
    except ImportError:
        return _without_grpc
    return otlp_grpc.send


def _without_grpc(*_: object) -> ExportMetricsServiceResponse:
    raise NotDelivered(
        "OTEL_EXPORTER_OTLP_PROTOCOL=grpc needs trainstat's grpc extra: pip install "
        "opentelemetry-exporter-otlp-proto-grpc, or use http/protobuf"
    )
