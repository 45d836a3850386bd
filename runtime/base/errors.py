"""Everything that tosakit raises on purpose. A message names the subject, the cause and the remedy."""


class Error(Exception):
    """The base of every deliberate error."""


class UsageError(Error):
    """An argument, a flag or an input array is not what the call takes."""


class FileError(Error):
    """A file is missing, damaged or of another kind, or cannot be written."""


class UnsupportedError(Error):
    """The model is sound, but tosakit cannot compile it correctly."""


class BuildError(Error):
    """The operands given to the TOSA builder do not fit the op."""


class PassError(Error):
    """A rule or a pass misbehaved."""


class CompileError(Error):
    """IREE could not compile the module."""


class MismatchError(Error):
    """Two results that should agree do not."""


class RunError(Error):
    """A compiled model could not be loaded, or a call of it failed."""
