import pytest

import tosakit


@pytest.fixture
def load_text(tmp_path):
    """Load MLIR text, or its bytes, as a user would: from a file."""

    def load(text, **options):
        path = tmp_path / "model.mlir"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return tosakit.load(path, **options)

    return load
