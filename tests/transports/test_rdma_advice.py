"""What an engine and the doctor make of RDMA devices, on a copy of what the kernel would show."""

import resource

import pytest

import fsmkv
from fsmkv.cli import doctor
from fsmkv.cli.output import Grade
from fsmkv.runtime import negotiation
from fsmkv.transports import ShmTransport, UnreachableError, rdma, tcp
from fsmkv.transports.lanes import Lanes
from fsmkv.transports.library import ucx_settings
from support.pairs import succeed


@pytest.fixture
def add_device(tmp_path, monkeypatch):
    monkeypatch.setattr(rdma, "DEVICES", tmp_path / "sys")
    monkeypatch.setattr(rdma, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(rdma, "PROCESS", tmp_path)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)
    monkeypatch.setattr(negotiation, "_room_for_strangers", lambda: 8)
    for name in "UCX_TLS", "UCX_NET_DEVICES":
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "uverbs0").touch()

    def add(name, state="4: ACTIVE", description="a card"):
        (port := rdma.DEVICES / name / "ports/1").mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
        (rdma.DEVICES / name / "node_desc").write_text(f"{description}\n")

    return add


@pytest.fixture
def as_if_on_two_hosts(monkeypatch):
    start = negotiation.TcpNegotiation.__init__

    def start_far_apart(self, *arguments, **options):
        start(self, *arguments, **options)
        self.is_local = False

    async def refuse(*_):
        raise UnreachableError("another host")

    monkeypatch.setattr(negotiation.TcpNegotiation, "__init__", start_far_apart)
    monkeypatch.setattr(ShmTransport, "connect", refuse)


@pytest.mark.usefixtures("as_if_on_two_hosts")
@pytest.mark.parametrize(
    ("transport", "state", "warnings"),
    [("auto", "4: ACTIVE", 1), ("auto", "1: DOWN", 0), ("tcp", "4: ACTIVE", 0)],
)
def test_an_engine_that_falls_back_to_tcp_beside_an_active_port_warns_once(
    add_device, make_engine, caplog, transport, state, warnings
):
    add_device("mlx5_0", state)
    engine = make_engine(transport=transport)
    succeed(engine.link([make_engine(transport="tcp").address for _ in range(2)]))
    assert len(caplog.messages) == warnings
    assert all('RDMA on mlx5_0:1. Give both engines transport="nixl"' in each for each in caplog.messages)


def test_the_remedy_begins_with_the_likeliest_cause(add_device, monkeypatch):
    assert rdma.remedy("nixl").startswith("NIXL's wheel")
    monkeypatch.setenv("UCX_TLS", "tcp")
    assert rdma.remedy("nixl").startswith("Check that UCX_TLS=tcp")
    (rdma.DEVICE_FILES / "uverbs0").unlink()
    assert "add --device" in rdma.remedy("nixl")


def test_a_limit_on_locked_memory_is_named_only_beside_a_device(add_device, monkeypatch, caplog):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (8 << 20,) * 2)
    monkeypatch.setattr(tcp.TcpTransport, "__init__", lambda *_: 1 / 0)
    with pytest.raises(fsmkv.Error, match=r"division by zero$"):
        fsmkv.Engine(transport="tcp")
    assert doctor._rdma_devices("rdma").status is doctor._try_transfer("nixl-rdma", 1).status is Grade.ABSENT
    add_device("mlx5_0")
    with pytest.raises(fsmkv.Error, match=r"ulimit -l allows only 8,192 KiB. Raise it: ulimit -l unlimited"):
        fsmkv.Engine(transport="tcp")
    for on_loopback in True, False:
        ucx_settings(on_loopback=on_loopback)
        assert ("hang as it starts: RDMA pins memory" in caplog.text) != on_loopback
    finding = doctor._rdma_devices("rdma")
    assert (finding.status, "only 8,192 KiB" in finding.detail) == (Grade.WARNING, True)


@pytest.mark.usefixtures("add_device")
@pytest.mark.parametrize(
    ("capabilities", "users", "limit"),
    [("4000", "0 0 4294967295", None), ("bfff", "0 0 4294967295", 1024), ("4000", "0 1000 1", 1024)],
)
def test_the_limit_does_not_bind_a_process_that_the_kernel_exempts(monkeypatch, capabilities, users, limit):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024,) * 2)
    (rdma.PROCESS / "status").write_text(f"Name:\tpython\nCapEff:\t{capabilities:0>16}\n")
    (rdma.PROCESS / "uid_map").write_text(f"  {users}\n")
    assert rdma.locking_limit() == limit


def test_datagrams_are_turned_off_only_on_soft_roce_and_where_tcp_can_take_their_place(
    add_device, monkeypatch
):
    add_device("mlx5_0")
    assert "TLS" not in ucx_settings(on_loopback=False)
    add_device("rxe0", description="rxe")
    assert ucx_settings(on_loopback=False)["TLS"] == "^ud,ud:aux"
    monkeypatch.setenv("UCX_NET_DEVICES", "rxe0:1")
    assert "TLS" not in ucx_settings(on_loopback=False)


@pytest.mark.parametrize(
    ("names", "route"),
    [
        ("sysv/memory cma/memory rc_mlx5/mlx5_0:1", "shm: staged, by cma/memory"),
        (
            "tcp/eth0 rc_mlx5/mlx5_0:1 rc_mlx5/mlx5_1:1",
            "rdma: staged, by rc_mlx5/mlx5_0:1 and rc_mlx5/mlx5_1:1",
        ),
        ("tcp/eth0", "tcp: staged, by tcp/eth0"),
        ("", "unknown: staged"),
    ],
)
def test_a_route_names_the_lanes_that_carry_the_payload(names, route):
    assert Lanes(tuple(names.split())).route("staged") == route
