"""One rank's batch, as a schedule hands it to whatever fetches it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from captiondb.sampling.order import Indices


class Ticket(int):
    """An index that carries its epoch to whichever process fetches it."""

    epoch: int | None
    valid: bool | None


class Step(NamedTuple):
    indices: Indices
    shuffle_seed: int
    epoch: int | None  # None draws on torch's generator. In a schedule, it is the shuffle seed.
    valid: NDArray[np.bool_] | None = None
    consumed: int = 0  # of the epoch's samples, by all ranks, after this step

    def tickets(self) -> list[int]:
        tickets = [Ticket(index) for index in self.indices.tolist()]
        for place, ticket in enumerate(tickets):
            ticket.epoch = self.epoch
            ticket.valid = None if self.valid is None else bool(self.valid[place])
        return list(tickets)

    @staticmethod
    def of(indices: Indices, tickets: Sequence[Any]) -> "Step":
        valid = None if tickets[0].valid is None else np.array([t.valid for t in tickets])
        return Step(indices, tickets[0].epoch, tickets[0].epoch, valid)
