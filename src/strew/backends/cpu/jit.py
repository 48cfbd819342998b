"""Turns LLVM text into machine code for this processor, and fixes how kernels are called.

A kernel is `i32 kernel(ptr arrays, ptr integers, i64 task, i64 tasks)`. It does piece `task` of
`tasks`, and returns nonzero to report a fault. `arrays` points to NumPy's array objects, read in
place: asking Python for an array's address would cost more than a small kernel does.
"""

import functools
import itertools
import threading

import llvmlite.binding as llvm

from strew.backends.cpu.assembler import Assembler

# In NumPy's ABI, an array's data pointer follows the object's header.
_DATA_OFFSET = object.__basicsize__

_lock = threading.Lock()
_serials = itertools.count()


class Compiled:
    """Machine code, which lives as long as this object does."""

    count = 0  # of all compilations so far

    def __init__(self, text: str, name: str = "kernel") -> None:
        with _lock:
            machine, engine = _engine()
            module = llvm.parse_assembly(text)
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            module.verify()
            _optimize(module, machine)
            builder = llvm.JITLibraryBuilder().add_object_img(machine.emit_object(module))
            builder.add_current_process().export_symbol(name)
            self._library = builder.link(engine, f"strew{next(_serials)}")
            self.address: int = self._library[name]
            Compiled.count += 1


def _optimize(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    # Kernels arrive vectorized and tiled, so a few scalar clean-ups are all that they need.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_new_gvn_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))


@functools.cache
def _engine() -> tuple[llvm.TargetMachine, llvm.LLJIT]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(),
        features=llvm.get_host_cpu_features().flatten(),
        opt=2,
        reloc="pic",
        codemodel="small",
    )
    return machine, llvm.create_lljit_compiler(use_jit_link=True)


@functools.cache
def has_feature(name: str) -> bool:
    return bool(llvm.get_host_cpu_features().get(name, False))


def is_x86() -> bool:
    return has_feature("sse2")


def begin_kernel(arrays: int, integers: int) -> tuple[Assembler, list[str], list[str]]:
    """Start a kernel. Gives its assembler, its arrays' data pointers and its integers."""
    code = Assembler("i32 @kernel(ptr %arrays, ptr %integers, i64 %task, i64 %tasks)")

    def word(type_: str, base: str, offset: int) -> str:
        return code(f"load {type_}, ptr {code.address('i8', base, offset)}, align 1")

    objects = [word("ptr", "%arrays", 8 * k) for k in range(arrays)]
    pointers = [word("ptr", array, _DATA_OFFSET) for array in objects]
    return code, pointers, [word("i64", "%integers", 8 * k) for k in range(integers)]


def task_range(
    code: Assembler, units: str, task: str = "%task", tasks: str = "%tasks"
) -> tuple[str, str]:
    """A task's share of `units`."""
    start, stop = (code(f"mul i64 {units}, {k}") for k in (task, code(f"add i64 {task}, 1")))
    return code(f"udiv i64 {start}, {tasks}"), code(f"udiv i64 {stop}, {tasks}")
