"""The measurements behind the docs' figures. Run one as `python -m benchmarks.NAME`, on an idle machine."""
