"""Writing LLVM IR: values, addresses, formulas and the functions around the kernels."""
