"""Models that PyTorch quantized, on integer ops."""

from __future__ import annotations

from tosakit.passes import Module, Tensor, module_pass
from tosakit.passes.quantization import pairs
from tosakit.passes.quantization.grids import INT8, Grid
from tosakit.passes.quantization.layer import Layer, is_float, is_marked
from tosakit.passes.quantization.network import Network
from tosakit.passes.quantization.products import Weighted


@module_pass
def lower_quantized(module: Module) -> None:
    """Compute in integers what lies between the dequantize and quantize ops of PT2E or of fake quantization.

        quantize(relu(conv2d(dequantize(x), dequantize(w))))  ->  clamp(rescale(conv2d(x, w)))

    The bias and the multiplier are rounded, as on any integer back end, so a result can move by a step.
    """
    marked = [op for op in module.walk() if op.name in ("tosa.cast", "tosa.mul") and is_marked(op)]
    grids = {op.result: found.grid for op in marked if (found := pairs.as_dequantized(op.result))}
    grids = {x: grid for x, grid in grids.items() if grid.dtype == INT8 and grid.gains is None}
    if not grids:
        return
    roundings = filter(None, map(pairs.as_quantize, marked))
    wanted = {each.x: each.grid for each in roundings if len(each.x.users) == 1 and each.grid.dtype == INT8}
    network, layers = Network(module), []
    unrounded: set[Tensor] = set()  # on a grid here, though not yet in PyTorch
    for layer in network.layers:
        has_grids = layer.inputs and all(x in grids for x in layer.inputs)
        if not has_grids or (isinstance(layer, Weighted) and not layer.stored()):
            continue
        source, target = grids[layer.inputs[0]], _grid_wanted(layer, network, wanted)
        if not layer.keeps_grid:
            grid = target
        elif layer.is_exact_on(source) or layer.inputs[0] in unrounded or (target and target.is_like(source)):
            grid = source
        else:
            continue
        if grid and is_float(layer.output):
            grids[layer.output] = grid
            layers.append(layer)
            if not layer.keeps_grid or layer.inputs[0] in unrounded:
                unrounded.add(layer.output)
        elif isinstance(layer, Weighted):
            layers.append(layer)
    pairs.lower(pairs.Borders(module), [pairs.Placement(x, grids, grids.get(x.output), INT8) for x in layers])
    pairs.cancel_pairs(module)


def _grid_wanted(layer: Layer, network: Network, wanted: dict[Tensor, Grid]) -> Grid | None:
    """That of the quantize op which alone reads the output. Rounding commutes with moves, clamps and maximums."""
    later = network.onward(layer.output)
    if any(not each.keeps_grid or each.averages for each in later):
        return None
    return wanted.get([layer, *later][-1].output)
