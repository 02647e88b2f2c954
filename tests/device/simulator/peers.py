"""How the devices of several processes meet: through a little shared memory."""

import math
import mmap
import os

from .timeline import Queue


class Communicator:
    """It runs one operation at a time, so no member is more than one meeting ahead of another.

    Making one blocks the host until all members have come, as ProcessGroupNCCL::initNCCLComm does.
    """

    def __init__(self, store, name, rank, size):
        self.stream, self.last = Queue(), None
        self._rank, self._size, self._number = rank, size, 1
        if rank == 0:
            os.ftruncate(file := os.memfd_create("communicator"), 32 * size)
            store.set(name, f"/proc/{os.getpid()}/fd/{file}")
        else:
            file = os.open(store.get(name), os.O_RDWR)
        # For even and for odd meetings, each member has the number and the time of its arrival.
        self._cells = memoryview(mmap.mmap(file, 32 * size)).cast("d")
        store.set(f"{name}/{rank}", "here")
        store.wait([f"{name}/{member}" for member in range(size)])
        os.close(file)

    def meet(self, arrival):
        """When the last member arrives at the next meeting: infinite until all have said."""
        cells, first = self._cells, self._number % 2 * 2
        cells[first + 4 * self._rank + 1] = arrival
        cells[first + 4 * self._rank] = self._number
        if any(number != self._number for number in cells[first::4]):
            return math.inf
        self._number += 1
        return max(cells[first + 1 :: 4])
