"""`import fsmkv` is quick because of what it leaves out. `python -X importtime` shows the rest."""

import subprocess
import sys

PROGRAM = """
import sys
at_start = set(sys.modules)
import fsmkv
imported = set(sys.modules)
with fsmkv.Engine() as prefill, fsmkv.Engine() as decode:
    layout = fsmkv.Layout(1, 1, 8, "float16", 4)
    prefill.offer("key", prefill.allocate(layout, 1), [0])
    assert decode.pull(prefill.address, "key", decode.allocate(layout, 1), [0]).wait().ok
print(*imported - at_start)
print(*set(sys.modules) - imported)
"""
DEPENDENCIES = {"attr", "attrs", "msgspec", "numpy", "transitions"}
THEIRS = {"six", "typing_extensions", "cython_runtime"}
LEFT_OUT = (
    *("fsmkv.cli", "fsmkv.integrations", "fsmkv.node", "fsmkv.testing"),
    *("fsmkv.handlers.daemon", "fsmkv.handlers.locking", "fsmkv.handlers.signals"),
    *("fsmkv.machines.drawing", "transitions.extensions"),
    *("fsmkv.transports.mpi", "fsmkv.transports.nixl", "fsmkv.transports.staging", "fsmkv.transports.ucx"),
    "fsmkv.transports.library",
    *("importlib.metadata", "multiprocessing"),
)


def test_the_import_loads_what_an_engine_needs_and_no_more():
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
    loaded, later = (line.split() for line in output.splitlines())
    packages = {name.partition(".")[0] for name in loaded if not name.startswith("_")}
    assert packages - sys.stdlib_module_names - THEIRS == {"fsmkv", *DEPENDENCIES}
    assert [name for name in loaded if name.startswith(LEFT_OUT)] == []
    assert {name.split(".")[2] for name in loaded if "fsmkv.trace." in name} == {"format", "kinds", "record"}
    # An import in the middle of a transfer would delay it, and could fail for want of a descriptor.
    assert [name for name in later if name.startswith("fsmkv")] == []
