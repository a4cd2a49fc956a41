"""Scenario files: races between production cores, told a step at a time."""

from fsmkv.testing.stories.runner import Telling, run_stories, run_story, story_files

__all__ = ["Telling", "run_stories", "run_story", "story_files"]
