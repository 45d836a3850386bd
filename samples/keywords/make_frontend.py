"""Write the library `frontend`, which turns 30 ms of sound into the ten MFCCs that MLPerf Tiny's keyword model takes.

Usage: python samples/keywords/make_frontend.py TARGET FOLDER
"""

import sys

import numpy as np
import torch

import tosakit

RATE, WINDOW, TRANSFORM, STRIDE = 16000, 480, 512, 16
BANDS, LOWEST, HIGHEST, COEFFICIENTS = 40, 20, 4000, 10
BINS = HIGHEST * TRANSFORM // RATE


def mel_bands() -> np.ndarray:
    """Triangles that are evenly spaced on the mel scale, by frequency and band."""
    bins = np.log1p(np.arange(BINS) * RATE / TRANSFORM / 700)[:, None]
    edges, width = np.linspace(*np.log1p(np.array([LOWEST, HIGHEST]) / 700), BANDS + 2, retstep=True)
    return np.maximum(1 - np.abs(bins - edges[1:-1]) / width, 0)


def cosines() -> np.ndarray:
    angles = np.pi / BANDS * np.outer(np.arange(BANDS) + 0.5, np.arange(COEFFICIENTS))
    return np.sqrt(2 / BANDS) * np.cos(angles)


class Mfcc(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(WINDOW) / 32768)
        turns = torch.exp(-2j * torch.pi / TRANSFORM * torch.outer(torch.arange(BINS), torch.arange(STRIDE)))
        self.register_buffer("turns", torch.view_as_real(turns))
        self.register_buffer("bands", torch.from_numpy(mel_bands()).float())
        self.register_buffer("cosines", torch.from_numpy(cosines()).float())

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        """The transform is in two steps: as one product, its matrix would take half a megabyte of flash."""
        frame = torch.nn.functional.pad(samples * self.window, (0, TRANSFORM - WINDOW))
        short = torch.fft.fft(frame.reshape(-1, STRIDE), dim=0).repeat(BINS * STRIDE // TRANSFORM, 1)
        spectrum = (short * torch.view_as_complex(self.turns)).sum(1).abs()
        return torch.log(spectrum @ self.bands + 1e-6) @ self.cosines


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    example = torch.from_numpy(np.random.default_rng(0).integers(-3000, 3000, WINDOW, np.int16))
    written = tosakit.export(Mfcc().eval(), sys.argv[2], (example,), emit="c", name="frontend", target=sys.argv[1])
    print(*written.notes, sep="\n")
