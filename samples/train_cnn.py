"""Train a small CNN on compiled gradients, beside PyTorch's own training. Needs the `torch` extra."""

import copy
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn

import tosakit

STEPS, BATCH, RATE = 60, 32, 0.4
Batch = tuple[torch.Tensor, torch.Tensor]


def batches() -> list[Batch]:
    with np.load(Path(__file__).with_name("digits_held_out.npz")) as digits:
        images, labels = torch.tensor(digits["images"]).reshape(-1, 1, 8, 8), torch.tensor(digits["labels"]).long()
    return [(images[chosen], labels[chosen]) for chosen in torch.randint(len(labels), (STEPS, BATCH))]


def train_compiled(model: nn.Module, data: list[Batch]) -> Iterator[float]:
    """A model's own parameters are compiled in as constants, so those that are to change are passed as inputs."""

    def loss(weights: dict[str, torch.Tensor], images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(torch.func.functional_call(model, weights, images), labels)

    weights = {name: parameter.detach().numpy().copy() for name, parameter in model.named_parameters()}
    step = tosakit.compile(tosakit.load(loss, (weights, *data[0]), gradients=True))
    for images, labels in data:
        value, *gradients, _of_images = step(*weights.values(), images, labels, np.float32(1))
        for weight, gradient in zip(weights.values(), gradients, strict=True):
            weight -= RATE * gradient
        yield float(value)


def train_in_torch(model: nn.Module, data: list[Batch]) -> Iterator[float]:
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for images, labels in data:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        yield loss.item()


def main() -> None:
    torch.manual_seed(0)
    features = [nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 3), nn.Tanh()]
    model, data = nn.Sequential(*features, nn.Flatten(), nn.Linear(64, 10)), batches()
    losses = np.array([list(train(copy.deepcopy(model), data)) for train in (train_compiled, train_in_torch)])
    print("step  compiled  PyTorch")
    for step in [0, *range(9, STEPS, 10)]:
        print(f"{step + 1:>4}  {losses[0, step]:8.5f}  {losses[1, step]:7.5f}")
    if not np.allclose(*losses, rtol=1e-3):
        sys.exit("The losses drifted apart.")


if __name__ == "__main__":
    main()
