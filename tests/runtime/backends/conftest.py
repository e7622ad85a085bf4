import pytest

from tests import fakes


@pytest.fixture
def device(monkeypatch, fresh_cache):
    return fakes.install_fake_gpu(monkeypatch)
