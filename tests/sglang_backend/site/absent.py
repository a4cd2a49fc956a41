"""Lets SGLang import large packages that these tests never use. Calling anything in them raises."""

import importlib.abc
import importlib.machinery
import sys
import types

# The last is SGLang's own, and runs torchvision while it is imported.
FOR_SERVERS = ("torchvision", "sgl_kernel", "sglang.srt.multimodal.exact_gpu_image_preprocess")
FOR_CLASSES = (
    *FOR_SERVERS,
    *("compressed_tensors", "gguf", "IPython", "openai", "openai_harmony", "scipy", "soundfile"),
    *("triton", "tvm_ffi", "xgrammar"),
    *("sglang.srt.entrypoints.openai.protocol", "sglang.srt.layers.moe.moe_runner.deep_gemm"),
)


class _Anything(type):
    """A class, so that it can stand in a type's hint or among a class's bases."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *_, **__):
        caller = sys._getframe(1)
        if "__module__" not in caller.f_locals and caller.f_code.co_name != "<module>":
            raise NotImplementedError(f"{cls.__name__} has no stand-in")
        return cls  # a decorator or a probe, during an import

    def __bool__(cls):
        return False

    def __getitem__(cls, _):
        return cls


class _Module(types.ModuleType):
    __version__ = "0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(f"{self.__name__}.{name}", (), {})


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names):
        self._names = names

    def find_spec(self, name, path=None, target=None):
        is_within = name.partition(".")[0] in self._names and isinstance(
            sys.modules.get(name.partition(".")[0]), _Module
        )
        if is_within or (name in self._names and _importer().startswith("sglang")):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        if spec.name == "torchvision":  # Transformers must go on finding it absent, and remembers the answer.
            from transformers.utils import is_torchvision_available

            is_torchvision_available()
        return _Module(spec.name)

    def exec_module(self, module):
        pass


def _importer():
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen")):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")


def pretend_installed(names):
    sys.meta_path.insert(0, _Finder(names))
