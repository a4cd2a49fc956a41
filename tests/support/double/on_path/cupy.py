"""Importing this puts the double in its place."""

from support import double

double.install()
