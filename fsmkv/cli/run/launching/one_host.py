"""Every rank is a child of the router."""

from fsmkv.cli.run.routing.ranks import start_here
from fsmkv.cli.run.serving import Invocation, serve
from fsmkv.cli.run.sides import Role
from fsmkv.cli.run.summary import Summary


def run(invocation: Invocation) -> Summary:
    places = invocation.options.places(*Role)
    plan, requests = invocation.prepare(places, *Role)
    with start_here(places, invocation.site()) as ranks:
        return serve(plan, requests, ranks)
