"""The installed versions of tosakit and of what it depends on."""

import functools
from importlib import metadata


@functools.cache
def version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "unknown"
