"""The array functions to IR. Each lowering takes a Composer, options, numbers and named arrays."""
