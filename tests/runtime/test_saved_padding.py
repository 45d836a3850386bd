"""A model that a release saved with `pad`, which then meant filling with zeros, and what that release gave for it."""

import numpy as np
import pytest

import tosakit
from tests.environment import ROOT
from tosakit.runtime.base import host

SAVED = ROOT / "tests" / "saved" / "padding-format-2"


def check(encoder, tolerance):
    with np.load(SAVED / "encoder.npz") as saved:
        for length in (17, 3, 8):
            results = encoder(saved[f"x{length}"], np.ones((1, length), np.float32))
            for got, name in zip(results, ("tokens", "sum"), strict=True):
                np.testing.assert_allclose(got, saved[f"{name}{length}"], 0, tolerance, strict=True)


@pytest.mark.skipif(host.architecture() != "x86_64", reason="the saved module is for x86-64-v2")
def test_its_module_gives_the_same_bits():
    check(tosakit.load_executable(SAVED / "encoder.vmfb"), 0)


def test_its_tosa_compiles_to_the_same_numbers():
    check(tosakit.compile(SAVED / "encoder.mlir", threads=1), 1e-5)
