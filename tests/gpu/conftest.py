import pytest
import torch


@pytest.fixture
def device():
    return torch.get_default_device()


@pytest.fixture
def pretend(pytestconfig):
    """The module that counts launches, waits and memory, and has a second device."""
    if pytestconfig.getoption("device") != "pretend":
        pytest.skip("it needs the pretend device")
    from gpu import pretend

    return pretend


@pytest.fixture
def real_gpu(pytestconfig, device):
    if pytestconfig.getoption("device") == "pretend" or device.type != "cuda":
        pytest.skip("it needs a real CUDA device")
