"""Serve's request router for the replicas. It runs in the front's process, and counts that front's requests."""

import math
import time
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from .homes import Homes

_SENDING_SECONDS = 5  # Serve does not say when a request is cancelled between the choice and the sending


class ConversationRouter(RequestRouter):
    """A request's session id is its conversation's key, and then any replicas that have refused it, between commas."""

    def initialize_state(self, **_: Any) -> None:
        self.homes = Homes()
        self.counted: dict[str, tuple[str, float]] = {}  # by request: its replica, and until when it counts there

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if not pending_request:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # or Serve would ask again at once if none has room
        request, now = pending_request.metadata, time.monotonic()
        key, *refused = request.session_id.split(",")
        replicas = {each.replica_id.unique_id: each for each in candidate_replicas}
        loads = dict.fromkeys(replicas.keys() - refused or replicas, 0)
        self.counted = {id: each for id, each in self.counted.items() if each[0] in replicas and each[1] > now}
        for name, _ in self.counted.values():
            if name in loads:
                loads[name] += 1
        ranked = self.homes.rank(key, loads)
        # It counts from now, or all the requests of a burst would see the same replica as the least busy.
        self.counted[request.internal_request_id] = ranked[0], now + _SENDING_SECONDS
        return [[replicas[name]] for name in ranked]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        if (id := pending_request.metadata.internal_request_id) in self.counted:
            self.counted[id] = replica_id.unique_id, math.inf

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self.counted.pop(internal_request_id, None)
