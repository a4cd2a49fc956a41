"""The page's set-up for several hosts, in which only P has a `listen`."""

import contextlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
from shells import run

from support import hosts
from support.libraries import each

PROMPT = range(100)
here = {}  # what a forked server has inherited, or keeps between calls


def prefill(host, transport):
    here["shell"] = here["make_shell"](transport=transport, listen=f"{host}:7000")
    return here["shell"].prefill(PROMPT)


def decode(params, transport):
    shell = here["make_shell"](transport=transport)
    request = shell.submit(PROMPT, params)
    run(shell)
    return shell.statuses(), shell.computed[request]


@pytest.mark.parametrize("transport", ["auto", *each("ucx", "nixl")])
def test_d_needs_only_the_secret(make_shell, tmp_path, monkeypatch, transport):
    monkeypatch.setenv("FSMKV_SECRET", hosts.SECRET)
    monkeypatch.setitem(here, "make_shell", make_shell)
    with contextlib.ExitStack() as stack:
        two = [stack.enter_context(contextlib.closing(hosts.Host(number, tmp_path))) for number in (1, 2)]
        hosts.join_by_veth(*two)
        servers = []
        for host in two:
            host.take_own_boot_id()
            server = ProcessPoolExecutor(1, multiprocessing.get_context("fork"), hosts.enter, (host.pid,))
            servers.append(stack.enter_context(server))
        params = servers[0].submit(prefill, two[0].ipv4, transport).result()
        assert servers[1].submit(decode, params, transport).result() == (["OK"], 3)
