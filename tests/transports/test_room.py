"""How much memory is free, as `allocate` and the commands see it."""

import pytest

import fsmkv
from fsmkv.transports import room
from fsmkv.transports.room import free_memory
from support.contents import LAYOUT

GIB = 1 << 30


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        pytest.param({}, 8 * GIB, id="no cgroups"),
        pytest.param(
            {
                "proc/self/cgroup": "0::/pod/app\n",
                "sys/fs/cgroup/pod/app/memory.max": "max\n",
                "sys/fs/cgroup/pod/memory.max": "1000\n",
                "sys/fs/cgroup/pod/memory.current": "700\n",
                "sys/fs/cgroup/pod/memory.stat": "anon 500\ninactive_file 200\n",
            },
            500,
            id="version 2, limited by a parent",
        ),
        pytest.param(
            {
                "proc/self/cgroup": "3:cpu:/docker/abc\n2:memory:/docker/abc\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
                "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 100\n",
            },
            400,
            id="version 1, seen from inside a container",
        ),
    ],
)
def test_free_memory_heeds_the_tightest_limit(tmp_path, files, expected):
    for name, text in {"proc/meminfo": "MemFree: 1 kB\nMemAvailable: 8388608 kB\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory(tmp_path).size == expected


def test_a_host_that_does_not_say_sets_no_limit(tmp_path):
    assert free_memory(tmp_path).size > 1 << 60


def test_allocate_refuses_what_its_cgroup_would_kill_it_for(make_engine, monkeypatch):
    monkeypatch.setattr(room, "_cgroup_rooms", lambda _: [room.Room(1 << 20, "left under the limit")])
    with pytest.raises(fsmkv.Error, match=r"only 1\.0 MiB of memory is left under the limit"):
        make_engine().allocate(LAYOUT, 1024)
