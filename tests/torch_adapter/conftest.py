import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def warm_workers():
    """A loader that stays open, so that the others of a test module start clean workers that have torch already."""
    from torch_support import Indexed

    from feedline.torch import DataLoader

    with DataLoader(Indexed(1), num_workers=1, multiprocessing_context="spawn") as loader:
        list(loader)
        yield


@pytest.fixture
def pretend_accelerator(monkeypatch):
    """Gives the list of the devices that threads select."""
    selected = []
    if not hasattr(torch, "accelerator"):
        pytest.skip("torch has had this module since 2.6")
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 3)
    monkeypatch.setattr(torch.accelerator, "set_device_index", selected.append)
    return selected
