"""What the fork server imports once, so that each tiny server need not."""

import contextlib
import importlib

import absent

absent.pretend_installed(absent.FOR_SERVERS)
for module in "entrypoints.http_server", "managers.tp_worker", "model_executor.model_runner", "models.llama":
    importlib.import_module(f"sglang.srt.{module}")
with contextlib.suppress(ImportError):
    importlib.import_module("sglang.srt.models.qwen3_next")
