"""Keeps chosen GPUs reserved and idle, so that the cluster cannot hand them out again."""

from collections.abc import Iterable

from selfcorrect.runtime.fleet import Done, Event, Fleet, Gpu, Replica

# Past this, the GPU's node has left or someone else has taken the GPU.
_SEARCH_SECONDS = 120


class Quarantine:
    """Ray reserves no GPU by name, and frees no part of a group.

    So the free GPUs of a node are reserved one by one until the right one comes, and the others are then let go.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.held: dict[Gpu, Replica] = {}
        self._sought_until: dict[Gpu, float] = {}
        self._pending: Replica | None = None
        self._bystanders: list[Replica] = []

    @property
    def is_searching(self) -> bool:
        return bool(self._sought_until)

    def seek(self, gpus: Iterable[Gpu]) -> None:
        """Catch GPUs that have just been freed."""
        self._sought_until.update(dict.fromkeys(sorted(gpus), self._fleet.now() + _SEARCH_SECONDS))

    def keep_only(self, gpus: set[Gpu]) -> None:
        for gpu in self.held.keys() - gpus:
            self.held.pop(gpu).close()
        now = self._fleet.now()
        self._sought_until = {gpu: end for gpu, end in self._sought_until.items() if gpu in gpus and now < end}
        if self._sought_until:
            self._pending = self._pending or self._fleet.reserve_on(next(iter(self._sought_until)).node_id)
            return
        for replica in [*self._bystanders, *([self._pending] if self._pending else [])]:
            replica.close()
        self._pending, self._bystanders = None, []

    def handle(self, event: Event) -> None:
        if isinstance(event, Done) and event.replica is self._pending:
            self._pending = None
            if event.gpus and self._sought_until.pop(event.gpus[0], None) is not None:
                self.held[event.gpus[0]] = event.replica
            else:
                self._bystanders.append(event.replica)
        for gpu in [gpu for gpu, replica in self.held.items() if replica is event.replica]:
            if not isinstance(event, Done):  # Its node has left.
                self.held.pop(gpu).close()
