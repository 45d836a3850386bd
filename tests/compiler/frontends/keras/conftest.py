import importlib.util

import pytest

from tests.environment import unavailable
from tosakit.compiler.frameworks.keras import framework


@pytest.fixture(scope="session")
def tf():
    if importlib.util.find_spec("tensorflow") is None:
        unavailable("the keras extra is not installed")
    return framework.load()[0]


@pytest.fixture
def keras(tf):
    keras = framework.load()[1]
    keras.utils.set_random_seed(0)
    return keras
