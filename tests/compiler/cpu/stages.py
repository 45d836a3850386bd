"""What the CPU back end makes of a module."""

from tosakit.compiler import cpu


def stage_names(module):
    """Those of each kernel. Fails if an op that computes is left to IREE."""
    module = module.clone()
    launches, _ = cpu.lower(module, cpu.machine_for("x86-64-v3"), merge=False)
    left = {op.name for op in module.walk() if op.name.startswith("tosa.")}
    assert left <= {"tosa.const", "tosa.const_shape", "tosa.reshape"}
    return [tuple(launch.stages) for launch in launches]
