import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_and_on_one_thread():
    """Other test processes have the other cores."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
