"""What the CPU back end makes of a module."""

from tosakit.compiler.backend import BuildOptions
from tosakit.compiler.backend.planning import plan_in_place
from tosakit.runtime.base import host


def runs_here(record):
    return record.architecture == host.architecture() and all(map(host.features().get, record.features))


def plan_of(module, **options):
    return plan_in_place(module.clone(), BuildOptions(**{"target": "x86-64-v3", "threads": 1} | options))


def stage_names(module):
    """Those of each phase. Fails if an op is left to IREE."""
    functions = plan_of(module).functions
    assert [op for function in functions for op in function.left] == []
    phases = [phase for function in functions for launch in function.launches for phase in launch.phases]
    return [tuple(stage.name for stage in phase.stages) for phase in phases]
