"""Keeps chosen GPUs reserved and idle, so that the cluster cannot hand them out again."""

from collections.abc import Iterable

from selfcorrect.runtime.fleet import Done, Event, Fleet, Gpu, Replica

# After this long, the GPU's node must have left, or someone else has taken the GPU.
_SEARCH_SECONDS = 120


class Quarantine:
    """The reservations that keep bad or suspect GPUs out of use.

    Ray cannot reserve a GPU by name, or free part of a placement group. So a node's free GPUs are reserved one by one
    until the right one comes, and the others are then released.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.held: dict[Gpu, Replica] = {}
        self._sought_until: dict[Gpu, float] = {}
        self._pending: Replica | None = None
        self._other_reservations: list[Replica] = []

    @property
    def is_searching(self) -> bool:
        return bool(self._sought_until)

    def seek(self, gpus: Iterable[Gpu]) -> None:
        """Start trying to reserve these GPUs, which have just been freed."""
        self._sought_until.update(dict.fromkeys(sorted(gpus), self._fleet.now() + _SEARCH_SECONDS))

    def keep_only(self, gpus: set[Gpu]) -> None:
        for gpu in self.held.keys() - gpus:
            self.held.pop(gpu).close()
        now = self._fleet.now()
        self._sought_until = {gpu: end for gpu, end in self._sought_until.items() if gpu in gpus and now < end}
        if self._sought_until:
            self._pending = self._pending or self._fleet.reserve_on(next(iter(self._sought_until)).node_id)
            return
        for replica in [*self._other_reservations, *([self._pending] if self._pending else [])]:
            replica.close()
        self._pending, self._other_reservations = None, []

    def handle(self, event: Event) -> None:
        if isinstance(event, Done) and event.replica is self._pending:
            self._pending = None
            if event.gpus and self._sought_until.pop(event.gpus[0], None) is not None:
                self.held[event.gpus[0]] = event.replica
            else:
                self._other_reservations.append(event.replica)
        for gpu in [gpu for gpu, replica in self.held.items() if replica is event.replica]:
            if not isinstance(event, Done):  # Its node has left.
                self.held.pop(gpu).close()
