"""Importing this prepares SGLang's classes for a test's own process, and loads the plugin's entry point."""

import absent

absent.pretend_installed(absent.FOR_CLASSES)

from sglang.srt.plugins import load_plugins  # noqa: E402

load_plugins()
