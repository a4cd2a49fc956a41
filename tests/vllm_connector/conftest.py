import logging
import os

import pytest

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "OMP_NUM_THREADS": "1"}


@pytest.fixture
def make_shell(tmp_path):
    from shells import Shell
    from vllm.platforms.interface import CpuArchEnum, Platform

    shells = []

    def make(*kinds, **options):
        shells.append(Shell(tmp_path, *kinds, **options))
        return shells[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Platform, "get_cpu_architecture", classmethod(lambda _: CpuArchEnum.OTHER))  # no Triton
        yield make
    for shell in shells:
        shell.close()


@pytest.fixture
def warnings(caplog):
    """vLLM's loggers do not reach the root, where pytest listens."""
    logger = logging.getLogger("vllm.fsmkv")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
