"""Fixtures that every test may use."""

import gc
import os
from pathlib import Path

import pytest

LONGEST_FILES = ("test_installation.py", "test_docs.py", "test_opinfo.py")


def pytest_collection_modifyitems(items):
    """A worker takes whole files. With the longest first, none is left to finish alone."""
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache, and neither do their child processes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOSAKIT_CACHE_DIR", str(tmp_path_factory.mktemp("compile-cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def cheap_collections():
    """What the frameworks have loaded lives on, and would cost every full collection up to a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def corpus():
    """The folder of published models and inputs, with `models/` and `inputs/` inside."""
    folder = os.environ.get("TOSAKIT_CORPUS")
    if not folder:
        pytest.skip("set TOSAKIT_CORPUS to test on published models")
    if not Path(folder, "models").is_dir():
        pytest.fail(f"TOSAKIT_CORPUS is {folder}, which has no models/ folder")
    return Path(folder).resolve()


@pytest.fixture
def forget_lowerings(monkeypatch):
    """The custom ops that a test registers do not outlast it."""
    from tosakit.compiler.frontends import custom_ops

    monkeypatch.setattr(custom_ops, "_declared", {})
