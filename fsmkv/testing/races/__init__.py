"""Races between production cores, each scripted a step at a time in a file of `scripts/`."""

from fsmkv.testing.races.runner import Playback, run_race, run_races, script_files

__all__ = ["Playback", "run_race", "run_races", "script_files"]
