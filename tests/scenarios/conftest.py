import contextlib
import socket

import pytest

from support import hosts
from support.marks import USUAL_ROUTES
from support.nodes import Node
from support.nursery import Nursery
from support.pairs import Pair
from support.proxy import Proxy
from support.scripted import ScriptedPeer
from support.wire import Wire


@pytest.fixture(scope="session")
def nursery():
    with contextlib.closing(Nursery()) as started:
        yield started


@pytest.fixture(params=USUAL_ROUTES)
def route(request):
    """Tests in which it matters how the bytes move widen this with `every_route`."""
    return request.param


@pytest.fixture(params=["pull", "push"])
def way(request):
    return request.param


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def new_process(request, nursery, route, cleanup):
    """Makes nodes whose engines are yet to start. Each that survives a passing test is audited."""
    nodes = []

    def make():
        nodes.append(Node(nursery, route))
        cleanup.callback(nodes[-1].dispose)
        return nodes[-1]

    failures = request.session.testsfailed
    yield make
    if request.session.testsfailed == failures:
        survivors = [node for node in nodes if node.is_alive and node.address]
        for node in survivors:
            node.resume()
        for node in survivors:
            node.audit()


@pytest.fixture
def new_node(new_process):
    return lambda **options: new_process().start(**options)


@pytest.fixture
def new_pair(new_node, way):
    """The options are those of the prefill engine."""
    return lambda **options: Pair(new_node(**options), new_node(), way)


@pytest.fixture
def pair(new_pair):
    return new_pair()


@pytest.fixture
def new_proxy(cleanup):
    return lambda node: cleanup.enter_context(contextlib.closing(Proxy(node.address)))


@pytest.fixture
def new_proxied_pair(new_node, new_proxy, way):
    def make(**options):
        prefill, decode = new_node(**options), new_node()
        proxy = new_proxy(prefill if way == "pull" else decode)
        return Pair(prefill, decode, way, via=proxy.address), proxy

    return make


@pytest.fixture
def scripted_peer(cleanup):
    """Makes peers that have passed the handshake and have a link to the node."""
    return lambda node: cleanup.enter_context(ScriptedPeer(node, _reserve(cleanup))).greet().join()


@pytest.fixture
def reserved_address(cleanup):
    return _reserve(cleanup)


def _reserve(cleanup):
    """Nobody listens there, and no other program is given the port, but an engine may take it."""
    placeholder = cleanup.enter_context(socket.socket())
    placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    placeholder.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{placeholder.getsockname()[1]}"


@pytest.fixture
def wire(nursery, two_hosts, cleanup):
    started = Wire(nursery, *two_hosts)
    cleanup.callback(started.dispose)
    return started


@pytest.fixture
def new_node_on(new_process):
    """Makes a node on a host. Unless told otherwise it has a secret, and chooses its own transport."""

    def make(host, **options):
        node = new_process()
        node.run(hosts.enter, host.pid)
        return node.start(
            **{"listen": f"{host.ipv4}:0", "secret": hosts.SECRET, "transport": "auto"} | options
        )

    return make
