"""Asks the inference services about a broadcast, a delta update or a reload before it is ordered.

A worker that is told to join a process group blocks until all members have come, and has lost its
weights if the tensors turn out not to fit. So whatever can be refused is refused here.
"""

import secrets
from collections.abc import Callable, Iterable

from rolloutd.buffer.loop.fleet import Fleet
from rolloutd.buffer.loop.mailbox import Mailbox
from rolloutd.buffer.loop.nodes import Service, holds
from rolloutd.buffer.rules import steps
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.config.services import join_address
from rolloutd.errors import Unavailable, WeightsRejected
from rolloutd.v1.buffer_pb2 import Address, BroadcastWeightsRequest
from rolloutd.v1.worker_pb2 import Offer


def offered(offer: Offer, services: Iterable[Service]) -> list[Service]:
    """Call it inside a tick."""
    offer.offer_id = secrets.token_hex(4)
    for service in (asked := list(services)):
        service.pending.offers.append(offer)
    return asked


async def answers_to(
    offer: Offer, send: Callable[[], list[Service]], mailbox: Mailbox, timeout_s: float
) -> list[Service]:
    """Runs `send` in a tick. Gives its services once each has answered, left or run out of time."""
    asked = await mailbox.apply(send)
    await mailbox.until(
        lambda: all(s.has_answered(offer) or not s.outbox for s in asked), timeout_s
    )
    return asked


async def have_fetched(ledger: Ledger, fleet: Fleet, mailbox: Mailbox, path: str) -> None:
    """Waits while the services fetch a delta update. They generate meanwhile.

    One that is behind already, fails, or takes over `load_timeout_s` is left to catch up by itself.
    """
    offer, timeout_s = Offer(path=path), ledger.config.inference.load_timeout_s

    def send() -> list[Service]:
        services = offered(offer, (one for one in fleet.services.values() if one.workers))
        version = ledger.run.weights.version
        return [s for s in services if any(holds(w, version) for w in s.workers)] or services

    asked = await answers_to(offer, send, mailbox, timeout_s)
    late = f"the fetch took over {timeout_s:g} s (inference.load_timeout_s)"
    faults = [s.offer_reply.refusal if s.has_answered(offer) else late for s in asked if s.outbox]
    if faults and all(faults):
        raise WeightsRejected(f"no worker was told to load, so the old weights stay: {faults[0]}")


async def agree_on_address(
    ledger: Ledger, fleet: Fleet, mailbox: Mailbox, request: BroadcastWeightsRequest
) -> Address:
    """Gives the first address that all workers reach, if they all accept the tensors."""
    broadcast = request.broadcast
    addresses = [Address(host=broadcast.host, port=broadcast.port), *request.other_addresses]
    offer = Offer(addresses=addresses, buckets=broadcast.buckets)
    gone = Unavailable("a worker of the process group is gone")

    def send() -> list[Service]:
        homes = {w.status.instance: s for s in fleet.services.values() for w in s.workers}
        if broadcast.first_ranks.keys() - homes.keys():
            raise gone
        offer.base.version = ledger.run.weights.version
        offer.base.names = steps.updated_names(ledger)
        return offered(offer, {homes[instance] for instance in broadcast.first_ranks})

    asked = await answers_to(offer, send, mailbox, ledger.config.production.stall_timeout_s)
    if not all(service.has_answered(offer) for service in asked):
        raise gone
    if refusal := next((s.offer_reply.refusal for s in asked if s.offer_reply.refusal), ""):
        raise WeightsRejected(f"nothing was sent: {refusal}")
    if all(service.offer_reply.lacking for service in asked):
        raise WeightsRejected(f"nothing was sent: {asked[0].offer_reply.lacking}")
    causes = []
    for index, address in enumerate(addresses):
        if not (cut_off := [s for s in asked if s.offer_reply.unreachable[index]]):
            return address
        causes.append(
            f"{cut_off[0].service_id} cannot reach {join_address(address.host, address.port)} "
            f"({cut_off[0].offer_reply.unreachable[index]})"
        )
    raise WeightsRejected(
        "the workers cannot reach the trainer. Give update_weights host=, with an address of the "
        f"trainer's machine that they can reach, or use a folder. {'; '.join(causes)}"
    )
