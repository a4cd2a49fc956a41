"""Lets `python -m fsmkv` stand for the `fsmkv` command."""

from fsmkv.cli.main import app

app(prog_name="fsmkv")
