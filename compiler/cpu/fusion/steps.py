"""Goes once its importers say `statements`."""

from tosakit.compiler.cpu.fusion.statements import Check, Control, Jump, Label, Move, Storage

__all__ = ["Check", "Control", "Jump", "Label", "Move", "Storage"]
