"""MLIR bytecode in a form that outlives the TOSA dialect that wrote it.

From version 5 on, bytecode packs each op's attributes in an order that only the writer's dialect knows. Version 4
stores them by name, so it can be read with no knowledge of the dialect at all.
"""

from __future__ import annotations

import io

from iree.compiler import ir

STABLE_VERSION = 4


def write_stable(module: ir.Module) -> bytes:
    buffer = io.BytesIO()
    module.operation.write_bytecode(buffer, desired_version=STABLE_VERSION)
    return buffer.getvalue()
