"""A scheduler's line to the router, when it is one of several replicas."""

import logging

from treadle.ipc import Sender
from treadle.messages import ReplicaState, UpdateVote

logger = logging.getLogger(__name__)


class RouterLink:
    def __init__(self, address: str, dp_rank: int) -> None:
        self.received = 0
        self._sender = Sender(address)
        self._reported = ReplicaState(dp_rank=dp_rank)

    def report(self, open_requests: int, waiting: int, free_slots: int) -> None:
        """Most steps change none of this, and then nothing is sent."""
        state = ReplicaState(
            dp_rank=self._reported.dp_rank,
            received=self.received,
            open=open_requests,
            waiting=waiting,
            free_slots=free_slots,
        )
        if state != self._reported:
            self._sender.send(state)
            self._reported = state

    def vote(self, failure: str | None) -> None:
        if failure is None:
            logger.info("The new weights are loaded, and wait for the other replicas")
        self._sender.send(UpdateVote(failure))

    def close(self) -> None:
        self._sender.close()
