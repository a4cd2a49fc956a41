import pytest
import torch


@pytest.fixture(autouse=True)
def _on_one_thread(monkeypatch):
    """In every process, so that all round alike, and none spins for a core on a busy machine."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    with torch.inference_mode():
        yield


@pytest.fixture
def transport():
    return "shm"
