"""The commands' child processes, and the messages that pass between a run's."""

import pickle
import signal
import struct
import subprocess
import sys
from multiprocessing import Pipe

import pytest

from fsmkv.cli import children
from fsmkv.cli.run.messages import MAX_MESSAGE_BYTES, Listening, Stopped, receive, send, set_timeout
from support.runs import is_running, wait_until

PREAMBLE = "import os, time\nfrom fsmkv.cli import children\n"


def start(code, *connections, **options):
    return children.Child([sys.executable, "-c", PREAMBLE + code], connections=connections, **options)


@pytest.fixture
def pipe():
    one, other = Pipe()
    with one, other:
        yield one, other


def test_a_child_takes_its_connections_over_and_may_end_by_itself(pipe):
    ours, theirs = pipe
    child = start("children.inherited()[0].send(os.environ['WORD'])", theirs, variables={"WORD": "here"})
    assert ours.recv() == "here"
    with pytest.raises(EOFError):
        ours.recv()
    children.stop([child], grace=60)
    assert children.ending(child.returncode) == "exited with status 0"


def test_a_child_that_stays_is_killed_with_all_that_it_started(pipe):
    ours, theirs = pipe
    child = start("if pid := os.fork(): children.inherited()[0].send(pid)\ntime.sleep(100)", theirs)
    grandchild = ours.recv()
    children.stop([child], grace=0.01)
    assert child.returncode == -signal.SIGKILL
    wait_until(lambda: not is_running(grandchild))


def test_last_words_are_the_end_of_the_output_on_one_line(tmp_path):
    with open(tmp_path / "log", "w+b") as log:
        start("os.write(1, b'x' * 9999 + b'\\nbad\\nlane\\n')", stdout=log, stderr=subprocess.STDOUT).wait()
        words = children.last_words(log)
    assert words.endswith("x bad lane")
    assert len(words) <= children.MAX_QUOTED_BYTES


def test_a_last_message_is_heard_although_the_answer_could_not_be_sent(pipe):
    ours, theirs = pipe
    send(theirs, Stopped("out of memory"))
    theirs.close()
    send(ours, Listening("127.0.0.1:1"))
    assert receive(ours) == Stopped("out of memory")
    with pytest.raises(EOFError):
        receive(ours)


def test_a_pickle_is_no_message(pipe):
    ours, theirs = pipe
    theirs.send_bytes(pickle.dumps(Stopped("pickled")))
    with pytest.raises(EOFError):
        receive(ours)


def test_too_long_a_message_is_refused_by_its_length_alone(pipe):
    ours, theirs = pipe
    with children.as_socket(theirs) as raw:
        raw.sendall(struct.pack("!i", MAX_MESSAGE_BYTES + 1))
    with pytest.raises(EOFError):
        receive(ours)


@pytest.mark.parametrize("unread_bytes", [0, 8 << 20], ids=["says nothing", "reads nothing"])
def test_an_end_that_keeps_the_other_waiting_counts_as_gone(pipe, unread_bytes):
    ours, _ = pipe
    set_timeout(ours, 1)
    send(ours, Stopped("x" * unread_bytes))
    with pytest.raises(EOFError):
        receive(ours)
