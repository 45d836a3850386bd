"""Fixtures that every test may use."""

import gc
import os
import sys
from pathlib import Path

import pytest

from tests import shortcut
from tests.environment import ROOT

LONGEST_FILES = ("test_installation.py", "test_docs.py", "test_opinfo.py")
# These are about the .vmfb and its runtime, or about what users get.
THROUGH_IREE = (
    "tests/compiler/backend/iree/",
    "tests/compiler/backend/test_gpu.py",
    "tests/compiler/cpu/test_targets.py",
    "tests/compiler/frontends/tflite/test_corpus.py",
    "tests/driver/building/test_cache.py",
    "tests/driver/building/test_nothing_lost.py",
    "tests/runtime/",
    "tests/test_",
)


def pytest_collection_modifyitems(items):
    """A worker takes whole files. With the longest first, none is left to finish alone."""
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Around the test's fixtures too. See tests/shortcut.py."""
    is_listed = item.path.relative_to(ROOT).as_posix().startswith(THROUGH_IREE)
    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "linux" and not is_listed and not item.get_closest_marker("through_iree"):
            shortcut.take(patch)
        return (yield)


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
