"""The batch policy. It is given arrivals, departures and the time, and says what to run; it does no I/O."""

from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, islice
from operator import attrgetter

from inferry.core.request import BACKGROUND
from inferry.engine.call import Call

#: How far past the head to look for requests that can share its batch.
_LOOKAHEAD = 4096
_RANK = attrgetter("rank")


class BatchQueue:
    """The oldest request of the lowest rank always goes next, with as many later ones as fit beside it."""

    def __init__(self, max_wait: float = 0, preferred: Collection[int] = ()) -> None:
        """A batch of a `preferred` number of rows goes at once, and without what would come after it."""
        self._preferred = preferred
        self._max_wait = max_wait
        self.calls: OrderedDict[Call, None] = OrderedDict()
        #: These three leave out work in the background, which holds nobody up.
        self.count = self.rows = self.size = 0
        #: How many have a rank. While none has, the order of arrival is the order.
        self._ranked = 0

    def __len__(self) -> int:
        return len(self.calls)

    def __iter__(self) -> Iterator[Call]:
        return iter(self.calls)

    def add(self, call: Call) -> None:
        self.calls[call] = None
        if call.rank:
            self._ranked += 1
            if call.rank == BACKGROUND:
                return
        self.count += 1
        self.rows += call.form.rows
        self.size += call.form.size

    def put_back(self, calls: Sequence[Call]) -> None:
        """Return requests to the head of the queue, in their order."""
        for call in reversed(calls):
            self.add(call)
            self.calls.move_to_end(call, last=False)

    def remove(self, call: Call) -> bool:
        if call not in self.calls:
            return False
        del self.calls[call]
        self._ranked -= call.rank != 0
        if call.rank != BACKGROUND:
            self.count -= 1
            self.rows -= call.form.rows
            self.size -= call.form.size
        return True

    @property
    def head(self) -> Call:
        return min(self.calls, key=_RANK) if self._ranked else next(iter(self.calls))

    @property
    def due(self) -> float:
        """When the head stops waiting for its batch to fill."""
        return self.head.arrived + self._max_wait

    def take(self, now: float) -> list[Call]:
        """The next batch. It is empty if the queue is, or if the head may still wait until `due`."""
        calls = islice(sorted(self.calls, key=_RANK) if self._ranked else self.calls, _LOOKAHEAD)
        head = next(calls, None)
        if head is None:
            return []
        batch = [head]
        form = head.form
        key, rows, size, limit = form.key, form.rows, form.size, form.max_rows
        may_wait = False
        if rows < limit and not head.alone:
            for call in calls:
                form = call.form
                if form.key == key and form.rows and not call.alone:
                    if rows + form.rows > limit:
                        break
                    batch.append(call)
                    rows += form.rows
                    size += form.size
            else:
                may_wait = rows < limit and now < head.arrived + self._max_wait
        if self._preferred and not 0 < self._max_wait <= now - head.arrived:
            sizes = enumerate(accumulate(call.form.rows for call in batch), 1)
            if count := max((count for count, total in sizes if total in self._preferred), default=0):
                return [call for call in batch[:count] if self.remove(call)]
        if may_wait:
            return []
        if self._ranked:
            return [call for call in batch if self.remove(call)]
        for call in batch:
            del self.calls[call]
        self.count -= len(batch)
        self.rows -= rows
        self.size -= size
        return batch
