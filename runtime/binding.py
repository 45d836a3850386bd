"""IREE's native runtime module, without the `iree.runtime` package, whose ml_dtypes takes most of a second to load."""

from iree._runtime.libs import _runtime as rt

__all__ = ["rt"]
