"""Doubles of the two neighbours of a relay: an operation, and a producer that is not ours."""

import secrets
import struct
import subprocess
from pathlib import Path

import pytest

import fsmkv
from fsmkv.node.signals import LayerWords
from support.contents import PATIENCE


class Declarations:
    """An operation that only notes what it is told."""

    _layer_counts = ()

    def __init__(self, key="request"):
        self.key, self.outcome, self.calls, self.was_cancelled = key, None, [], False

    def ready(self, *, layers, end=None, last=False):
        if layers:
            self.calls.append((layers, end, last))

    def cancel(self):
        self.was_cancelled = True


class CProducer:
    def __init__(self, program):
        self.process = subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.pid = self.process.pid

    def start(self, command):
        print(command, file=self.process.stdin, flush=True)

    def do(self, *commands):
        """Returns the step word."""
        for command in commands:
            self.start(command)
            step = int(self.process.stdout.readline())
        return step

    def kill(self):
        self.process.kill()
        self.process.communicate()


def fresh_words():
    words = LayerWords(uuid=f"test-{secrets.token_hex(6)}")
    yield words
    words.unlink()


def path_of(name):
    return Path("/dev/shm", name)


def read_words(words):
    return tuple(struct.unpack("=i", path_of(name).read_bytes())[0] for name in words.names[:2])


def write_word(name, value):
    with path_of(name).open("r+b") as file:
        file.write(struct.pack("=i", value))


def suffix_of(words):
    return words.names.step.removeprefix("splitwise_complete_prefilled_step_")


def failure_of(future):
    with pytest.raises(fsmkv.Error) as caught:
        future.result(PATIENCE)
    return str(caught.value)
