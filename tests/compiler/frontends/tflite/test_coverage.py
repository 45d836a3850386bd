"""No op and no option goes untested, and the table in the docs is the registry's."""

import copy
import json
import re
from collections import defaultdict
from functools import cache

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.compiler.frontends.tflite.harness import all_cases, graph_of, refusal
from tests.environment import ROOT
from tosakit.cli import main
from tosakit.compiler.frontends.tflite.custom import lowerings
from tosakit.compiler.frontends.tflite.op_options import default_options, snake_case
from tosakit.compiler.frontends.tflite.reader import BUILTIN_NAMES

OPS = {op.name: op for op in lowerings()}
# LiteRT's Python package registers no kernel for these, so their cases spell out the expected values.
NO_KERNEL = {"STABLEHLO_AND", "STABLEHLO_CASE", "STABLEHLO_SHIFT_LEFT", "STABLEHLO_WHILE"}


@cache
def uses():
    """By op name: each case that has the op, the graph that the case builds, and the op in it."""
    found = defaultdict(list)
    for case in all_cases():
        graph, _ = graph_of(case)
        for operator in (operator for table in graph.model.subgraphs for operator in table.operators):
            code = graph.model.operatorCodes[operator.opcodeIndex]
            found[code.customCode or BUILTIN_NAMES[code.builtinCode]].append((case, graph, operator))
    return found


def test_there_are_at_least_130_builtin_ops():
    assert len({name for name, op in OPS.items() if not op.is_custom} & set(BUILTIN_NAMES.values())) >= 130


def test_every_op_is_compared_with_litert():
    compared = {
        name for name, found in uses().items() if any(not getattr(case, "expected", None) for case, *_ in found)
    }
    assert OPS.keys() - compared == NO_KERNEL
    assert uses().keys() >= NO_KERNEL


def options_of(operator):
    return operator.builtinOptions or operator.builtinOptions2


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if not op.is_custom and default_options(name)])
def test_every_option_is_tested_or_refused(name):
    defaults = default_options(name)
    tables = [options_of(operator) or defaults for *_, operator in uses()[name]]
    for field, default in vars(defaults).items():
        if snake_case(field) in OPS[name].ignores or any(np.any(vars(table)[field] != default) for table in tables):
            continue
        graph, operator = copy.deepcopy(uses()[name][0][1:])
        table = options_of(operator) or copy.copy(defaults)
        setattr(table, field, [1] if default is None else default + 1)
        kind = type(table).__name__.removesuffix("T")
        union = "builtinOptions" if hasattr(schema.BuiltinOptions, kind) else "builtinOptions2"
        vars(operator).update({union: table, f"{union}Type": getattr(getattr(schema, "B" + union[1:]), kind)})
        assert snake_case(field) in refusal(graph)


def test_the_command_lists_the_registry(capsys):
    assert main(["ops"]) == 0
    assert re.search(r"^CONV_2D +builtin +grouped too$", capsys.readouterr().out, re.MULTILINE)
    assert main(["ops", "--json"]) == 0
    assert [row["name"] for row in json.loads(capsys.readouterr().out)["ops"]] == list(OPS)


def op_table():
    """Ops that share a note share a row."""
    rows = defaultdict(list)
    for op in OPS.values():
        rows[op.is_custom, op.note].append(f"`{op.name}`")
    lines = [
        f"| {', '.join(names)} | {'custom' if is_custom else 'builtin'} | {note} |"
        for (is_custom, note), names in sorted(rows.items(), key=lambda row: (row[0][0], bool(row[0][1])))
    ]
    builtins = sum(not op.is_custom for op in OPS.values())
    head = f"tosakit imports {builtins} builtin and {len(OPS) - builtins} custom ops.\n\n| Ops | Kind | Note |"
    return "\n".join([head, "|---|---|---|", *lines, "\n"])


def test_the_docs_list_the_registry():
    assert op_table() in (ROOT / "docs/ops.md").read_text(), f"put this in docs/ops.md:\n\n{op_table()}"
