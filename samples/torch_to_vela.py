"""From a PyTorch CNN to a command stream for Arm's Ethos-U55, with no TensorFlow on the way.

Usage: python samples/torch_to_vela.py [FOLDER]. It needs Arm's tosa-tools and `vela` on PATH: see docs/accelerators.md.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import tosakit

DEVICE = "ethos-u55-128"


def trained_cnn(images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model.eval()


def main(folder: Path) -> None:
    if not shutil.which("vela"):
        sys.exit("vela is not on PATH; install ethos-u-vela in a venv of its own, and add its bin folder")
    digits = np.load(Path(__file__).with_name("digits_held_out.npz"))
    images = torch.from_numpy(digits["images"]).float().permute(0, 3, 1, 2).contiguous()
    model = trained_cnn(images, torch.from_numpy(digits["labels"]).long())

    module = tosakit.load(model, (images[:1],))
    quantized = tosakit.quantize(module, "int8", images.numpy()[:100, None], integer_io=True)
    split = tosakit.partition(quantized, DEVICE)
    split.export(folder)
    print(split.summary())

    whole = tosakit.compile(split)  # the device's parts too, on this CPU
    ours = [whole(whole.inputs[0].quantize(image[None])).argmax() for image in images.numpy()]
    print(f"\nThe same digit as PyTorch for {np.mean(ours == model(images).argmax(1).numpy()):.1%} of the images.")
    print(f"Estimated on the device: {tosakit.cost(quantized, device=DEVICE).cycles:,} cycles.")

    for part in sorted(folder.glob("*.tosa")):
        vela = ["vela", part, "--accelerator-config", DEVICE, "--output-format", "raw", "--output-dir", folder / "vela"]
        subprocess.run(vela, check=True, stdout=subprocess.DEVNULL)
    for stream in sorted((folder / "vela").glob("*.npz")):
        print(f"{stream}: {np.load(stream)['cmd_data'].nbytes:,} bytes of commands")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/ethos"))
