from tosakit.passes import decline, rule, tosa


@rule("tosa.max_pool2d")
def pool_first(op):
    """Pool before the ReLU, which then has fewer elements to clamp."""
    relu = op.operands[0].producer
    if relu is None or relu.name != "tosa.clamp":
        return decline("the pool does not follow a clamp")
    return tosa.rebuild(relu, [tosa.rebuild(op, relu.operands)])
