"""What an export wrote."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tosakit.runtime.abi.signature import Signature


@dataclass(frozen=True)
class Exported:
    """The first of `files` holds the model. `facts` go into the command's JSON, and `notes` to the terminal."""

    files: list[Path]
    functions: dict[str, Signature]
    facts: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
