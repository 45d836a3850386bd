"""A rule that builds valid IR and wrong numbers. This names it, and exits with status 1:

tosakit compile samples/digits.tflite --plugin samples/wrong_rule.py --passes default,skip-relu --verify-each
"""

from tosakit.passes import decline, rule, tosa


@rule("tosa.max_pool2d")
def skip_relu(op):
    """Drop the ReLU before a max pool, in the belief that a maximum is never negative."""
    relu = op.operands[0].producer
    if relu is None or relu.name != "tosa.clamp":
        return decline("the pool does not follow a clamp")
    return tosa.rebuild(op, relu.operands)
