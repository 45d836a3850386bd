"""From a program of ATen ops to a module: its signature, its state, and the origin of each op."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from tosakit.compiler.frameworks.torch.dimensions import Varying
from tosakit.compiler.frameworks.torch.program import Program, quiet, source_line, tap_keys
from tosakit.compiler.frontends.options import Tap
from tosakit.compiler.frontends.tidying import tidy
from tosakit.compiler.frontends.torch.interpreter import Interpreter, NoLowering, op_name
from tosakit.compiler.frontends.torch.symbols import assume_as_traced
from tosakit.compiler.frontends.torch.values import Traced, is_complex, spec_of, stored
from tosakit.compiler.tosa import Origin, Variable
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.base.errors import BuildError, UnsupportedError

_PLACES_SHOWN = 3
_RANDOM = "it draws random numbers; call model.eval() to switch dropout off, or pass the noise as an input"


def import_programs(
    programs: Sequence[Program], *, with_taps: bool, varying: Varying | None = None
) -> tuple[Module, list[Tap]]:
    """A function for each program, and the taps of the last."""
    module = Module()
    initial: dict[str, torch.Tensor] = {}
    for program in programs:
        initial |= {x.name: x.value for x in program.arguments if x.kind != "input" and x.name in program.updated}
    variables = {name: module.variable(name, stored(value).numpy()) for name, value in initial.items()}
    taps = [_add_function(module, program, variables, with_taps, varying) for program in programs]
    module.verify()
    return module, taps[-1]


def _add_function(
    module: Module, program: Program, variables: dict[str, Variable], with_taps: bool, varying: Varying | None
) -> list[Tap]:
    steps = Steps(program)
    inputs = [argument for argument in program.arguments if argument.kind == "input"]
    initial = {x.name: x.value for x in program.arguments if x.kind != "input" and x.name in variables}
    specs = [spec_of(argument.name, argument.value) for argument in inputs]
    with module.function("main", specs, varying.shapes if varying else None) as function, torch.no_grad(), quiet():
        if varying:
            nodes = zip(program.graph.graph.find_nodes(op="placeholder"), program.arguments, strict=True)
            examples = [node.meta["val"] for node, argument in nodes if argument.kind == "input"]
            assume_as_traced(examples, [x.shape for x in function.arguments], varying.conditions)
        traced = steps.interpreter.traced
        arguments = [traced(tensor, x.value) for tensor, x in zip(function.arguments, inputs, strict=True)]
        state = {name: traced(variables[name].read(), value) for name, value in initial.items()}
        results = steps.run(arguments, state)
        for name, value in zip(program.updated, results[len(program.outputs) :], strict=True):
            variables[name].write(stored(value))
        taps = steps.taps if with_taps else {}
        named = [*zip(program.outputs, results, strict=False), *((tap.key, value) for tap, value in taps.items())]
        specs = [spec_of(name, value) for name, value in named]
        function.returns([stored(value) for _, value in named], specs)
    tidy(function)
    return list(taps)


class Steps:
    """Builds each node under its own origin, and goes on past those that it must refuse."""

    def __init__(self, program: Program) -> None:
        self.interpreter = Interpreter()
        self.taps: dict[Tap, Traced] = {}
        self.refusals: dict[tuple[str, str], list[Origin]] = defaultdict(list)
        self._program = program
        self._indices = {node: index for index, node in enumerate(program.graph.graph.nodes)}

    def run(self, inputs: Sequence[Any], state: dict[str, Any]) -> list[Any]:
        """The program's outputs, then its new state."""
        results = self.interpreter.run(self._program.graph, self._program.bind(inputs, state), self.apply)
        if self.refusals:
            raise UnsupportedError(_report(self.refusals))
        return results

    def apply(self, node: torch.fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        origin = Origin(self._program.layer(node), op_name(node.target), self._indices[node], *source_line(node))
        with origin.location():
            try:
                result = self.interpreter.apply(node.target, args, kwargs)
            except (UnsupportedError, BuildError) as error:
                self.refusals[origin.op, _reason(node.target, error)].append(origin)
                return self.interpreter.stand_in(node.target, args, kwargs)
        if node.target is not operator.getitem:
            for key, leaf in tap_keys(node, result):
                if isinstance(leaf, Traced) and not is_complex(leaf):
                    self.taps[Tap(key, origin)] = leaf
        return result


def _reason(target: Any, error: Exception) -> str:
    if not isinstance(error, NoLowering):
        return str(error)
    missing = error.args[0]
    if torch.Tag.nondeterministic_seeded in getattr(missing, "tags", ()):
        return _RANDOM
    subject = "it has" if missing is target else f"it needs {op_name(missing)}, which has"
    return f"{subject} no lowering; write it with other torch ops"


def _report(refusals: dict[tuple[str, str], list[Origin]]) -> str:
    lines = ["the model has ops that cannot be compiled:"]
    for (op, reason), origins in refusals.items():
        places = list(dict.fromkeys(str(origin).removeprefix(op).strip() for origin in origins))
        lines.append(f"  {op} ({len(origins)}×): {reason}")
        lines += [f"    {place}" for place in places[:_PLACES_SHOWN] if place]
        lines += [f"    and {len(places) - _PLACES_SHOWN} more"] if len(places) > _PLACES_SHOWN else []
    return "\n".join(lines)
