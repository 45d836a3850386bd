"""IREE has no fast Fourier transform for TOSA: it computes a sine for every term."""

from __future__ import annotations

from tosakit.compiler.backend.rules import legalizes
from tosakit.compiler.lowerings.fourier import as_products

legalizes("tosakit.fft")(as_products)
