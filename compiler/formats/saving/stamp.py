"""The record of who wrote a file. It is one plain string, so that it can be found even where the file cannot be parsed.

`FORMAT` goes up only when an older release would misread a new file. Every release reads every earlier format.
"""

from __future__ import annotations

import re

from tosakit.runtime.base.errors import FileError
from tosakit.runtime.base.versions import version_of

FORMAT = 1
ATTRIBUTE = "tosakit.saved"

_STAMP = re.compile(rb"tosakit format ([0-9]{1,9}) \(([ -'*-~]{0,200})\)")


def current() -> str:
    return f"tosakit format {FORMAT} (tosakit {version_of('tosakit')}, IREE {version_of('iree-base-compiler')})"


def refuse_newer(data: bytes) -> None:
    if (found := _STAMP.search(data)) and int(found[1]) > FORMAT:
        raise FileError(
            f"it is in format {int(found[1])} ({found[2].decode()}), and this release reads formats up to {FORMAT}; "
            "upgrade tosakit"
        )
