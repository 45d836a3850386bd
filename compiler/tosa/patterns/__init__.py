"""Groups of ops that a frontend writes, and that passes and kernels recognise again."""
