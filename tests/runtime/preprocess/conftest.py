import numpy as np
import pytest


@pytest.fixture
def rgb(figures):
    return np.array(figures[0])
