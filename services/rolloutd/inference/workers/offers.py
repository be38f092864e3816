"""Tells the buffer whether this service's workers could take an update."""

import asyncio
import os
from collections.abc import Sequence

from rolloutd.inference.engines.base import Refused
from rolloutd.inference.workers.contents import Contents
from rolloutd.inference.workers.worker import Worker
from rolloutd.system.addresses import is_loopback
from rolloutd.v1.buffer_pb2 import Address
from rolloutd.v1.worker_pb2 import Offer, OfferReply

_CONNECT_TIMEOUT_S = 3


async def reply_to(offer: Offer, workers: Sequence[Worker]) -> OfferReply:
    if offer.path:
        faults = await asyncio.gather(
            *(w.loader.prepare(offer.path, w.server.info) for w in workers)
        )
        return OfferReply(offer_id=offer.offer_id, refusal=faults[0] if all(faults) else "")
    unreachable = await asyncio.gather(*map(_why_unreachable, offer.addresses))
    # An attached server on another machine has other routes than this service has.
    elsewhere = [bool(worker.engine.host) for worker in workers]
    in_doubt = all(elsewhere) and all(unreachable)
    for index, address in enumerate(offer.addresses):
        if any(elsewhere) and is_loopback(address.host):
            unreachable[index] = "its servers are on other machines"
        elif in_doubt:
            unreachable[index] = ""
    reply = OfferReply(offer_id=offer.offer_id, unreachable=unreachable)
    for worker in workers:
        if (info := worker.server.info) and (obstacle := worker.loader.broadcast_obstacle(info)):
            reply.refusal = f"worker {worker.name} {obstacle}. Give path=."
            return reply
    try:
        await asyncio.to_thread(workers[0].loader.check_buckets, offer.buckets)
    except Refused as refusal:
        reply.refusal = str(refusal)
        return reply
    contents = Contents.of_broadcast(offer.buckets)
    lacks = [w.loader.base_fault(contents, offer.base, w.server.sound_version) for w in workers]
    reply.lacking = lacks[0] if all(lacks) else ""
    return reply


async def _why_unreachable(address: Address) -> str:
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            _, writer = await asyncio.open_connection(address.host, address.port)
    except TimeoutError:
        return f"no answer in {_CONNECT_TIMEOUT_S} s"
    except OSError as error:
        return os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
    except (OverflowError, ValueError) as error:  # It is no host name, or no port.
        return str(error)
    writer.close()
    return ""
