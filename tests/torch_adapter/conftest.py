import pytest

pytest.importorskip("torch")


@pytest.fixture(scope="module")
def warm_workers():
    """A loader that stays open, so that the others of a test module start workers that have torch already."""
    from torch_support import Indexed

    from feedline.torch import DataLoader

    with DataLoader(Indexed(1), num_workers=1) as loader:
        list(loader)
        yield
