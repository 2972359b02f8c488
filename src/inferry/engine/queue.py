"""The batch policy. It is given arrivals, departures and the time, and says what to run; it does no I/O."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import islice

from inferry.engine.call import Call

#: How far past the head to look for requests that can share its batch.
_LOOKAHEAD = 4096


class BatchQueue:
    """The oldest request always goes next, with as many later ones as fit beside it."""

    def __init__(self, max_wait: float = 0) -> None:
        self._max_wait = max_wait
        self._calls: OrderedDict[Call, None] = OrderedDict()
        self.rows = 0
        self.size = 0

    def __len__(self) -> int:
        return len(self._calls)

    def __iter__(self) -> Iterator[Call]:
        return iter(self._calls)

    def add(self, call: Call) -> None:
        self._calls[call] = None
        self.rows += call.checked.rows
        self.size += call.checked.size

    def put_back(self, calls: Sequence[Call]) -> None:
        """Return requests to the head of the queue, in their order."""
        for call in reversed(calls):
            self.add(call)
            self._calls.move_to_end(call, last=False)

    def remove(self, call: Call) -> bool:
        if call not in self._calls:
            return False
        del self._calls[call]
        self.rows -= call.checked.rows
        self.size -= call.checked.size
        return True

    @property
    def due(self) -> float:
        """When the head stops waiting for its batch to fill."""
        return next(iter(self._calls)).arrived + self._max_wait

    def take(self, now: float) -> list[Call]:
        """The next batch. It is empty if the queue is, or if the head may still wait until `due`."""
        calls = islice(self._calls, _LOOKAHEAD)
        head = next(calls, None)
        if head is None:
            return []
        batch = [head]
        key, room = head.checked.key, head.checked.max_rows - head.checked.rows
        if head.checked.max_rows and room > 0 and not head.alone:
            for call in calls:
                checked = call.checked
                if checked.key == key and checked.rows and not call.alone:
                    if checked.rows > room:
                        break
                    batch.append(call)
                    room -= checked.rows
                    if not room:
                        break
            else:
                if now < head.arrived + self._max_wait:
                    return []
        for call in batch:
            self.remove(call)
        return batch
