"""Integer layers for cores with a dozen registers, no cache to block for, and their weights in flash."""

from __future__ import annotations

import math

from tosakit.compiler.cpu.kernels.convolution import Convolution
from tosakit.compiler.cpu.kernels.cortex_m.convolution import PatchConvolution
from tosakit.compiler.cpu.kernels.cortex_m.depthwise import SlidingDepthwise
from tosakit.compiler.cpu.kernels.cortex_m.lookup import Lookup
from tosakit.compiler.cpu.kernels.gather import Gather
from tosakit.compiler.cpu.kernels.stage import Stage
from tosakit.compiler.cpu.kernels.weights import Weights
from tosakit.compiler.cpu.kernels.window import Depthwise
from tosakit.compiler.cpu.targets.cortex_m import CortexM

_LIGHT_PRODUCTS = 320  # for a pixel of one channel: with fewer, copying its patch costs more than it saves


def specialised(stage: Stage) -> Stage:
    """The stage that does the same work best on its target."""
    if not isinstance(stage.target, CortexM) or not isinstance(stage, Convolution | Depthwise | Gather):
        return stage
    if isinstance(stage, Gather):
        return Lookup(stage) if Lookup.suits(stage) else stage
    weights = Weights.of(stage.ops[0])
    if weights is None or weights.is_float:
        return stage
    is_light = weights.shape[3] == 1 and math.prod(weights.shape) <= _LIGHT_PRODUCTS * stage.target.lanes
    if (is_light or isinstance(stage, Depthwise)) and SlidingDepthwise.suits(stage.x):
        return SlidingDepthwise(stage, weights)
    return PatchConvolution(stage, weights, stage.target) if isinstance(stage, Convolution) else stage
