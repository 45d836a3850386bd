"""The measurements behind the docs' figures. Run them with `python -m benchmarks [NAME]`, on an idle machine."""
