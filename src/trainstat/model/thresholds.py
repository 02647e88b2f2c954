"""The thresholds that an operator may change. Facts apply them, so findings and alerts agree."""

from msgspec import Struct

RANGES = {"seconds": (15, 1e6), "share": (1e-6, 1), "factor": (1, 1e6)}  # by a name's last word


class Thresholds(Struct, frozen=True):
    hang_seconds: float = 40.0  # without progress, or without a report
    straggler_share: float = 0.15  # of a step, by which a rank's own work outlasts its peers'
    data_wait_share: float = 0.3  # of a step
    pool_miss_factor: float = 3.0  # times a pool's usual share of misses
    pool_miss_share: float = 0.0005  # the least, for a pool that usually misses nothing
