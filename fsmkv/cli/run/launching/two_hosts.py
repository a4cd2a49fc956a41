"""Each side is on a host of its own, and both hosts are given the same run.

The host that listens has the router. The one that calls starts its own ranks, each with a connection of its
own to the router, and waits to be told the result.
"""

import contextlib
import hashlib
import os
from collections.abc import Sequence
from contextlib import ExitStack

import msgspec

from fsmkv.cli.run import display
from fsmkv.cli.run.channel import Channel
from fsmkv.cli.run.launching import rendezvous
from fsmkv.cli.run.launching.rendezvous import RENDEZVOUS_SECONDS, Reception
from fsmkv.cli.run.messages import Finished, Proposal, Site, Start, Stopped, narrow
from fsmkv.cli.run.plan import Options, Plan, PlanError
from fsmkv.cli.run.routing import processes
from fsmkv.cli.run.routing.ranks import Rank, start_here
from fsmkv.cli.run.routing.tally import Tally
from fsmkv.cli.run.serving import Invocation, serve
from fsmkv.cli.run.sides import Role
from fsmkv.cli.run.summary import Summary
from fsmkv.cli.workload import Request
from fsmkv.runtime import addresses

SECRET_VARIABLE = "FSMKV_SECRET"


def listen(invocation: Invocation, role: Role, address: str) -> Summary:
    secret = _secret(address)
    places = invocation.options.places(role)
    with ExitStack() as stack:
        reception = stack.enter_context(contextlib.closing(Reception(address, secret)))
        plan, requests = invocation.prepare(places, role)
        display.show_note(f"Waiting for the other side at {addresses.join(reception.host, reception.port)}")
        while not (caller := reception.admit(RENDEZVOUS_SECONDS)):
            pass
        stack.enter_context(caller)
        try:
            plan, ranks = _welcome(reception, caller, _proposal(role, plan, requests), stack)
            reception.close()
            ranks += stack.enter_context(start_here(places, _site(invocation, caller, secret)))
            summary = serve(plan, requests, ranks)
        except PlanError as error:
            caller.send(Stopped(str(error)))
            raise
        caller.send(Finished(summary))
        return summary


def call(invocation: Invocation, role: Role, address: str) -> Summary:
    secret = _secret(address)
    places = invocation.options.places(role)
    plan, requests = invocation.prepare(places, role)
    display.show_note(f"Calling the other side at {address}")
    with ExitStack() as stack:
        router = stack.enter_context(rendezvous.call(address, secret))
        site = _site(invocation, router, secret)
        endpoint = addresses.join(rendezvous.far_host(router), router.socket.getpeername()[1])
        router.send(_proposal(role, plan, requests))
        try:
            plan = narrow(_hear(router), Start).plan
            channels = {place: stack.enter_context(rendezvous.call(endpoint, secret)) for place in places}
            children = stack.enter_context(processes.start(channels, site))
            display.show_note("Serving. The other side shows the progress.")
            summary = narrow(_hear(router), Finished).summary
        except EOFError:
            lost = f"the other side, at {address}, has ended, or can no longer be reached"
            return Tally(plan, requests).summary(lost)
        # The router can tell only that a rank on this host has gone, and not why.
        crashed = next((child for child in children if child.has_crashed), None)
        return msgspec.structs.replace(summary, error=crashed.obituary()) if crashed else summary


def _welcome(
    reception: Reception, caller: Channel, ours: Proposal, stack: ExitStack
) -> tuple[Plan, list[Rank]]:
    """Agree on a plan, and admit the caller's ranks, which come in order."""
    try:
        home = f"on {rendezvous.far_host(caller)}"
        caller.socket.settimeout(RENDEZVOUS_SECONDS)
        theirs = narrow(caller.receive(), Proposal)
    except (EOFError, OSError):
        raise PlanError("the other side has ended, or has another version of fsmkv") from None
    plan = agree(ours, theirs)
    caller.send(Start(plan))
    ranks = []
    for place in plan.options.places(theirs.role):
        if not (channel := reception.admit(RENDEZVOUS_SECONDS)):
            raise PlanError(f"the {place} process ({home}) did not call within {RENDEZVOUS_SECONDS:g} s")
        ranks.append(Rank(place, stack.enter_context(channel), home))
    return plan, ranks


def agree(ours: Proposal, theirs: Proposal) -> Plan:
    """The plan that fits both hosts. Raises `PlanError`."""
    if ours.role is theirs.role:
        raise PlanError(f"both hosts have --side {ours.role}")
    differences = []
    for name in Options.__struct_fields__:
        one, other = (getattr(side.plan.options, name) for side in (ours, theirs))
        if one != other:
            option = "--" + name.replace("_", "-")
            differences.append(f"{option} is {one} for {ours.role} and {other} for {theirs.role}")
    if ours.workload != theirs.workload:
        differences.append("their requests differ")
    if differences:
        raise PlanError(f"both hosts must be given the same run, but {'; '.join(differences)}")
    blocks = min(ours.plan.pool_blocks, theirs.plan.pool_blocks)
    return msgspec.structs.replace(ours.plan, pool_blocks=blocks)


def _proposal(role: Role, plan: Plan, requests: Sequence[Request]) -> Proposal:
    return Proposal(role, plan, hashlib.sha256(msgspec.msgpack.encode(requests)).digest())


def _hear(router: Channel) -> Start | Finished:
    message = router.receive()
    if isinstance(message, Stopped):
        raise PlanError(message.cause)
    return message if isinstance(message, Start) else narrow(message, Finished)


def _site(invocation: Invocation, to_other_host: Channel, secret: bytes) -> Site:
    return invocation.site(addresses.join(rendezvous.near_host(to_other_host), 0), secret=secret)


def _secret(address: str) -> bytes:
    secret = os.fsencode(os.environ.get(SECRET_VARIABLE, ""))
    host, _ = addresses.split("address", address, any_port=True)
    if not (secret or addresses.is_loopback(host)):
        raise PlanError(f"{host} is not loopback, so set {SECRET_VARIABLE} to the same secret on both hosts")
    return secret
