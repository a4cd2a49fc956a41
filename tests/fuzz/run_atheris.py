"""`run_atheris.py messages|native|board EXTENSION [libFuzzer's arguments]`, as `make fuzz` runs it."""

import importlib.util
import sys

import atheris

EXTENSION_NAME = "fsmkv.native._native"


def load_extension(path):
    """Put the instrumented build in place of the ordinary one, for this process only."""
    spec = importlib.util.spec_from_file_location(EXTENSION_NAME, path)
    sys.modules[EXTENSION_NAME] = importlib.util.module_from_spec(spec)


def messages():
    with atheris.instrument_imports(include=["fsmkv"], enable_loader_override=False):
        import fuzzed_process
        import greeting_target
        import message_target
    mover = fuzzed_process.Mover()

    def play(data):
        if data and data[0] % 8 == 7:
            greeting_target.play(data[1:])
        else:
            message_target.play(mover, data[1:])

    return play


def native():
    """No Python is instrumented, so all the coverage that libFuzzer reports is of the C."""
    import native_target

    return native_target.play


def board():
    """As for `native`, the coverage is all of the C."""
    from board import twins

    return twins.play_roughly


if __name__ == "__main__":
    program, target, extension, *options = sys.argv
    load_extension(extension)
    atheris.Setup([program, *options], {"messages": messages, "native": native, "board": board}[target]())
    atheris.Fuzz()
