"""The one C extension, which pyproject.toml cannot declare because it needs NumPy's headers."""

import numpy as np
from setuptools import Extension, setup

small_calls = Extension(
    "tosakit.runtime._small_calls",
    ["runtime/_small_calls.c"],
    include_dirs=[np.get_include()],
    py_limited_api=True,
    optional=True,  # it only saves time, so an install without a C compiler goes on
)
setup(ext_modules=[small_calls])
