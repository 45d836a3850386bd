"""A .tosa goes to another compiler, which may take it literally."""

import warnings


def warn_if_literal(path: str, *, had_passes: bool) -> None:
    if path.lower().endswith(".tosa") and not had_passes:
        remedy = "for an accelerator use `tosakit import --device`, and otherwise give --passes default"
        warnings.warn(f"no passes ran, so {path} is a literal translation; {remedy}", stacklevel=1)
