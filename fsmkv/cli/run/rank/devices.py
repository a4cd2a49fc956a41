"""Which GPU a rank uses."""

from fsmkv.cli.run.plan import Options
from fsmkv.cli.run.sides import Place, Role
from fsmkv.gpu import cuda
from fsmkv.runtime.arguments import device


def require_device(name: str) -> None:
    """Raises `fsmkv.Error`."""
    if (number := device(name)) is not None:
        cuda.require_device(number)


def enter_device(options: Options, place: Place) -> str:
    """Makes it this thread's, and returns its name."""
    if (number := device(options.device)) is None:
        return "cpu"
    if options.device == "cuda":
        number = options.places(*Role).index(place) % cuda.runtime().getDeviceCount()
    cuda.require_device(number)
    cuda.runtime().setDevice(number)
    return f"cuda:{number}"
