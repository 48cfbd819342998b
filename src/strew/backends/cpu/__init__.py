"""Compiles loops to native code through LLVM, and runs them on a pool of threads."""
