"""Turns LLVM text into machine code for this processor, and fixes how kernels are called.

A kernel is `i32 kernel(ptr arrays, ptr integers, i64 task, i64 tasks)`. It does piece `task` of
`tasks`, and returns nonzero to report a fault. `arrays` holds the address of each array's elements.
"""

import atexit
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from strew import process
from strew.backends.cpu.assembler import Assembler

# A linker keeps some kilobytes for each library until it goes itself, so it serves only so many.
_LIBRARIES_PER_LINKER = 64

_lock = process.Lock()
atexit.register(_lock.call, lambda: None)  # waits for a compilation that Ctrl-C left running
_serials = itertools.count()
# Libraries to unload before the next compilation, each with its linker, which must outlive it.
_dropped: list[tuple[llvm.ResourceTracker, llvm.LLJIT]] = []


class Compiled:
    """Machine code, which lives as long as this object does."""

    count = 0  # of all compilations so far

    def __init__(self, text: str, name: str = "kernel") -> None:
        _in_llvm(self._compile, text, name)

    def _compile(self, text: str, name: str) -> None:
        while _dropped:
            library, linker = _dropped.pop()
            library.close()
        machine, serial = _machine(), next(_serials)
        linker = _linker(serial // _LIBRARIES_PER_LINKER)
        # A context keeps every constant that it has seen.
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            module.verify()
            tuning = llvm.create_pipeline_tuning_options(2)
            _passes().run(module, llvm.create_pass_builder(machine, tuning))
            builder = llvm.JITLibraryBuilder().add_object_img(machine.emit_object(module))
        library = builder.add_current_process().export_symbol(name).link(linker, f"strew{serial}")
        weakref.finalize(self, _dropped.append, (library, linker)).atexit = False
        self.address: int = library[name]
        Compiled.count += 1


def _in_llvm[T](function: Callable[..., T], *args: Any) -> T:
    """Ctrl-C inside llvmlite can leave its lock held, or make it free an object twice."""
    return process.uninterrupted(lambda: _lock.call(function, *args))


@functools.cache  # llvmlite never frees a pass manager
def _passes() -> llvm.ModulePassManager:
    # Kernels arrive vectorized and tiled, so a few scalar clean-ups are all that they need.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_new_gvn_pass()
    passes.add_simplify_cfg_pass()
    return passes


@functools.cache
def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(),
        features=llvm.get_host_cpu_features().flatten(),
        opt=2,
        reloc="pic",
        codemodel="small",
    )


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> llvm.LLJIT:
    return llvm.create_lljit_compiler(use_jit_link=True)


@functools.cache
def has_feature(name: str) -> bool:
    return bool(_in_llvm(llvm.get_host_cpu_features).get(name, False))


def is_x86() -> bool:
    return has_feature("sse2")


def begin_kernel(arrays: int, integers: int) -> tuple[Assembler, list[str], list[str]]:
    """Start a kernel. Gives its assembler, its arrays' data pointers and its integers."""
    code = Assembler("i32 @kernel(ptr %arrays, ptr %integers, i64 %task, i64 %tasks)")

    def word(type_: str, base: str, offset: int) -> str:
        return code(f"load {type_}, ptr {code.address('i8', base, offset)}, align 1")

    pointers = [word("ptr", "%arrays", 8 * k) for k in range(arrays)]
    return code, pointers, [word("i64", "%integers", 8 * k) for k in range(integers)]


def task_range(
    code: Assembler, units: str, task: str = "%task", tasks: str = "%tasks"
) -> tuple[str, str]:
    """A task's share of `units`."""
    start, stop = (code(f"mul i64 {units}, {k}") for k in (task, code(f"add i64 {task}, 1")))
    return code(f"udiv i64 {start}, {tasks}"), code(f"udiv i64 {stop}, {tasks}")
