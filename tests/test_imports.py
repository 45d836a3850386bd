"""No modules import one another, even inside a function or only for types. `make lint` checks the layers."""

import graphlib

import grimp

# A type's methods call its builder, or its writer.
BACKWARDS = [
    ("compiler.tosa.core.graph", "compiler.tosa"),
    ("compiler.tosa.core.module", "compiler.formats.saving"),
    ("compiler.cpu.codegen.value", "compiler.cpu.codegen.code"),
]


def test_there_is_no_import_circle():
    graph = grimp.build_graph("tosakit", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    for importer, imported in BACKWARDS:
        imports[f"tosakit.{importer}"].remove(f"tosakit.{imported}")
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 400
