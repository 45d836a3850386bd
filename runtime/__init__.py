"""Loading, running and timing compiled models, and the references that they are checked against."""

from tosakit.runtime.executable import Executable

__all__ = ["Executable"]
