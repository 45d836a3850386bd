from tosakit.passes import rule, tosa


@rule("tosa.max_pool2d")
def pool_first(op):
    """Pool before the ReLU, which then has fewer elements to clamp."""
    relu = op.operands[0].producer
    if relu and relu.name == "tosa.clamp":
        pooled = tosa.rebuild(op, relu.operands)
        return tosa.clamp(pooled, relu.attrs["min_val"], relu.attrs["max_val"])
