"""Compiles recorded kernel launches for GPUs that need not be there. Prints how many it made."""

import json
import sys

import triton
from triton.backends.compiler import GPUTarget

from strew.backends.gpu import kernel

TARGETS = {
    "sm_90": (GPUTarget("cuda", 90, 32), "cubin"),
    "gfx942": (GPUTarget("hip", "gfx942", 64), "hsaco"),
}


def main():
    (target, binary), made = TARGETS[sys.argv[1]], 0
    for source, arguments in json.load(sys.stdin):
        function = triton.jit(kernel.function_of(source))
        named = dict(zip(function.arg_names, arguments, strict=True))
        constants = {name: value for name, value in named.items() if not isinstance(value, str)}
        signature = {name: "constexpr" if name in constants else named[name] for name in named}
        tree = triton.compiler.ASTSource(function, signature, constants)
        made += bool(triton.compile(tree, target, kernel.OPTIONS).asm[binary])
    print(made)


if __name__ == "__main__":
    main()
