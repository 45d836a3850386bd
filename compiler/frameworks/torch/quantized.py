"""Preparing a model from torch's own quantization workflows for a trace."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from tosakit.runtime.base.errors import UnsupportedError


def refuse_legacy(model: torch.nn.Module | None) -> None:
    for path, layer in model.named_modules() if model is not None else ():
        package = type(layer).__module__
        is_quantized = package.startswith("torch.ao.nn.") and ".quantized." in package and ".reference" not in package
        if is_quantized and not type(layer).__name__.endswith("FloatFunctional"):
            raise UnsupportedError(
                f"layer {path!r} is a {type(layer).__name__} from torch's eager-mode quantization, whose packed "
                "weights cannot be traced; give the model as it was before convert(), quantize it with PT2E or "
                "torchao, or give the float model to tosakit.quantize"
            )


def as_float32(tensor: Any) -> Any:
    """Some of torchao's tensors ignore `float()`, so their scales and the dtype that they record are widened here."""
    wide = tensor.float()
    if wide.dtype == torch.float32:
        return wide
    names, fields = tensor.__tensor_flatten__()
    parts = {name: part.float() if (part := getattr(tensor, name)).is_floating_point() else part for name in names}
    fields = {key: torch.float32 if value is tensor.dtype else value for key, value in fields.items()}
    return tensor.__tensor_unflatten__(parts, fields, tensor.shape, tensor.stride())


@contextmanager
def fake_quantizers_fixed(model: torch.nn.Module | None) -> Iterator[None]:
    """QAT's layers read their switches from tensors, and write their ranges even when these cannot change."""
    layers = model.named_modules() if model is not None else ()
    fixed = {layer: _fixed(path, layer) for path, layer in layers if _is_fake_quantizer(layer)}
    try:
        for layer, forward in fixed.items():
            layer.forward = forward
        yield
    finally:
        for layer in fixed:
            del layer.forward


def _is_fake_quantizer(layer: torch.nn.Module) -> bool:
    """Of torch.ao or of its copy in torchao, and not a subclass with arithmetic of its own."""
    owner = type(layer).forward
    is_known = owner.__qualname__ in ("FakeQuantize.forward", "FusedMovingAvgObsFakeQuantize.forward")
    return is_known and owner.__module__.startswith(("torch.", "torchao.")) and "forward" not in vars(layer)


def _fixed(path: str, layer: Any) -> Any:
    if not layer.fake_quant_enabled.item():
        return lambda x: x
    observer = layer.activation_post_process
    if layer.observer_enabled.item() and not type(observer).__name__.startswith("FixedQParams"):
        raise UnsupportedError(
            f"the fake quantizer {path!r} still adjusts its range on each call, even in eval mode; "
            "call model.apply(torch.ao.quantization.disable_observer)"
        )
    scale, zero_point, bounds = layer.scale.clone(), layer.zero_point.clone(), (observer.quant_min, observer.quant_max)
    if type(layer).forward.__qualname__.startswith("Fused"):  # it takes its grid from the observer, on every call
        low, high, switches = observer.min_val.clone(), observer.max_val.clone(), torch.tensor([[0], [1]])
        options = (0.0, *bounds, 0, layer.is_per_channel, layer.is_symmetric_quant)
        if not low.numel() or not (low <= high).all():
            raise UnsupportedError(f"the fake quantizer {path!r} has seen no data; run the model on some first")
        torch.fused_moving_avg_obs_fake_quant(
            torch.zeros(low.numel(), 1), *switches, low, high, scale, zero_point, *options
        )
    grid = {"quant_min": bounds[0], "quant_max": bounds[1]}
    if layer.is_per_channel:
        return partial(
            torch.fake_quantize_per_channel_affine, scale=scale, zero_point=zero_point, axis=layer.ch_axis, **grid
        )
    return partial(torch.fake_quantize_per_tensor_affine, scale=scale.item(), zero_point=zero_point.item(), **grid)
