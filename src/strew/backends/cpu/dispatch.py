"""The generated code that hands a kernel's tasks to threads, and the words that those share."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator

import numpy as np

from strew.backends.cpu import jit
from strew.backends.cpu.assembler import Assembler, Operand

# Words of the shared state. Those that different threads write lie in different cache lines.
_BUSY, _JOB, _ARRAYS, WORKERS, _NUMBERED, START_TEAM, MEMBER_NUMBER = range(7)
_REMAINING, LINGER = 16, 17
_DONE, _FAULT = 32, 33
FIRST_WORKER, WORKER_WORDS = 48, 16
LOCK, _ASLEEP, _NEXT_TASK, _LAST_TASK = 0, 1, 8, 9  # of each thread. The caller is the last.
# Words of a job. The kernel's integers follow.
_STATE, _KERNEL, _TASKS, INTEGERS = range(4)
_FAULTED, _NO_MEMORY = 1, 2
_METH_FASTCALL = 0x80
# An object's header ends in its type. In NumPy's ABI, an array's data pointer comes next.
_DATA_OFFSET = object.__basicsize__
_TYPE_OFFSET = _DATA_OFFSET - 8
_DATA_METHOD = "data_ptr"  # of a tensor
# The floating-point mode that rounds to nearest and keeps subnormal numbers, in MXCSR or FPCR.
_X86_MODE, _ARM_MODE = 0x1F80, 0
# Pauses that an idle worker spends looking for the next kernel: some tens of microseconds.
_SPINS = 4000


def python_function(name: str, result: type, *args: type) -> "ctypes._CFunctionType":
    return ctypes.PYFUNCTYPE(result, *args)((name, ctypes.pythonapi))


def _python_address(name: str) -> str:
    address = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
    return f"inttoptr (i64 {address} to ptr)"


@functools.cache
def _permanent(text: str, name: str) -> int:
    compiled = jit.Compiled(text, name)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(compiled))  # threads run it through shutdown
    return compiled.address


_new_function = python_function(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)


def launcher(start_workers: Callable[[], None]) -> Callable[..., int]:
    """`launch(words, kernel, *arrays)`, built in: a call through ctypes outlasts a small kernel.

    An array is NumPy's, or a tensor. It gives 0, 1 for a fault, or 2 for a tensor with no memory.
    """
    launch: Callable[..., int] = _new_function(_definition(), start_workers, None)
    return launch


@functools.cache
def _definition() -> int:
    """The address of a PyMethodDef: name, code, flags and documentation."""
    name = b"launch"
    code = _permanent(_joined(_entry_text(), _launcher_text(), _member_text()), "enter")
    address = ctypes.cast(ctypes.c_char_p(name), ctypes.c_void_p).value
    definition = (ctypes.c_void_p * 4)(address, code, _METH_FASTCALL, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((name, definition)))
    return ctypes.addressof(definition)


def worker() -> int:
    """The address of a worker thread's function, which takes the shared words."""
    return _permanent(_worker_text(), "work")


def _joined(*functions: str) -> str:
    lines = [line for text in functions for line in text.splitlines()]
    declared = sorted({line for line in lines if line.startswith("declare")})
    return "\n".join([*declared, *(line for line in lines if line not in declared)])


class _State:
    """Atomic access to the shared words, from generated code."""

    def __init__(self, code: Assembler, words: str) -> None:
        self._code, self._words = code, words

    def get(self, word: Operand) -> str:
        return self._code(f"load atomic i64, ptr {self._at(word)} seq_cst, align 8")

    def set(self, word: Operand, value: Operand, ordering: str = "release") -> None:
        self._code.do(f"store atomic i64 {value}, ptr {self._at(word)} {ordering}, align 8")

    def update(self, how: str, word: Operand, value: Operand) -> str:
        """Gives the word's old value."""
        return self._code(f"atomicrmw {how} ptr {self._at(word)}, i64 {value} seq_cst")

    def test(self, how: str, value: str, against: Operand = 0) -> str:
        return self._code(f"icmp {how} i64 {value}, {against}")

    def own(self, thread: str, word: int) -> str:
        code = self._code
        return code(f"add i64 {code(f'mul i64 {thread}, {WORKER_WORDS}')}, {FIRST_WORKER + word}")

    def worker(self, number: str) -> tuple[str, str]:
        """A worker's lock, and the word that says whether it sleeps."""
        lock = self._code(f"inttoptr i64 {self.get(self.own(number, LOCK))} to ptr")
        return lock, self.own(number, _ASLEEP)

    def deal(self, tasks: str) -> None:
        code = self._code
        threads = code(f"add i64 {self.get(WORKERS)}, 1")
        with code.count(0, threads) as thread:
            start, stop = jit.task_range(code, tasks, thread, threads)
            self.set(self.own(thread, _NEXT_TASK), start)
            self.set(self.own(thread, _LAST_TASK), code(f"sub i64 {stop}, 1"))

    def drain(self, thread: str) -> None:
        """Claim and run tasks until none is left. A claim keeps the job's words from changing."""
        code = self._code
        with code.repeat() as finished:
            code.exit_if(self.test("sle", self.update("sub", _REMAINING, 1)), finished)
            job, arrays = (code(f"inttoptr i64 {self.get(w)} to ptr") for w in (_JOB, _ARRAYS))
            with code.when(_run_task(code, job, arrays, self._claimed_task(thread))):
                self.set(_FAULT, _FAULTED)
            self.update("add", _DONE, 1)

    def _claimed_task(self, thread: str) -> str:
        """The next of the first share that has one left, from this thread's own on."""
        code = self._code
        owner = code.variable("i64", thread)
        with code.repeat() as found:
            current = owner.get()
            task = self.update("add", self.own(current, _NEXT_TASK), 1)
            code.exit_if(self.test("sle", task, self.get(self.own(current, _LAST_TASK))), found)
            wraps = self.test("eq", current, self.get(WORKERS))
            owner.set(code(f"select i1 {wraps}, i64 0, i64 {code(f'add i64 {current}, 1')}"))
        return task

    def pause(self) -> None:
        if jit.is_x86():
            self._code.call("void", "llvm.x86.sse2.pause")

    def _at(self, word: Operand) -> str:
        return self._code.address("i64", self._words, word)


def _job_word(code: Assembler, job: str, word: int, type_: str = "i64") -> str:
    return code(f"load {type_}, ptr {code.address('i64', job, word)}, align 1")


def _run_task(code: Assembler, job: str, arrays: str, task: str) -> str:
    """Gives whether the task reported a fault."""
    kernel, tasks = _job_word(code, job, _KERNEL, "ptr"), _job_word(code, job, _TASKS)
    integers = code.address("i64", job, INTEGERS)
    fault = code(f"call i32 {kernel}(ptr {arrays}, ptr {integers}, i64 {task}, i64 {tasks})")
    return code(f"icmp ne i32 {fault}, 0")


@contextlib.contextmanager
def _standard_rounding(code: Assembler) -> Iterator[None]:
    """Each thread has a mode of its own, and any library may set it to flush subnormal numbers."""
    if jit.is_x86():
        saved, standard = code.variable("i32", 0), code.variable("i32", _X86_MODE)
        code.call("void", "llvm.x86.sse.stmxcsr", ("ptr", saved.address))
        mode = code(f"and i32 {saved.get()}, -64")  # the low bits only record exceptions
        differs = code(f"icmp ne i32 {mode}, {_X86_MODE}")
        setter, values = "llvm.x86.sse.ldmxcsr", [("ptr", v.address) for v in (standard, saved)]
    else:
        mode = code.call("i64", "llvm.aarch64.get.fpcr")
        differs = code(f"icmp ne i64 {mode}, {_ARM_MODE}")
        setter, values = "llvm.aarch64.set.fpcr", [("i64", str(_ARM_MODE)), ("i64", mode)]
    with code.when(differs):
        code.call("void", setter, values[0])
    yield
    with code.when(differs):
        code.call("void", setter, values[1])


def _entry_text() -> str:
    """Python's way in. Starts the workers if they are needed, and releases the interpreter."""
    code = Assembler("ptr @enter(ptr %start_workers, ptr %arguments, i64 %count)")

    def python(result: str, name: str, *args: str) -> str:
        return code(f"call {result} {_python_address(name)}({', '.join(args)})")

    def constant(value: object) -> str:
        return f"ptr inttoptr (i64 {id(value)} to ptr)"

    def fail_on_null(result: str) -> None:
        with code.when(code(f"icmp eq ptr {result}, null")):
            code.leave("ret ptr null")

    packed, arrays = code("load ptr, ptr %arguments"), code("alloca ptr, i64 %count")
    with code.count(0, code("sub i64 %count, 2")) as k:
        argument = code.address("ptr", code.address("ptr", "%arguments", 2), k)
        array = code(f"load ptr, ptr {argument}")
        kind = code(f"load ptr, ptr {code.address('i8', array, _TYPE_OFFSET)}")
        is_numpy = python("i32", "PyType_IsSubtype", f"ptr {kind}", constant(np.ndarray))
        data = code.variable(
            "ptr", code(f"load ptr, ptr {code.address('i8', array, _DATA_OFFSET)}")
        )
        with code.when(code(f"icmp eq i32 {is_numpy}, 0")):
            call = constant(_DATA_METHOD), f"ptr {argument}", "i64 1", "ptr null"
            fail_on_null(address := python("ptr", "PyObject_VectorcallMethod", *call))
            data.set(python("ptr", "PyLong_AsVoidPtr", f"ptr {address}"))
            code.do(f"call void {_python_address('Py_DecRef')}(ptr {address})")
            with code.when(code(f"icmp eq ptr {data.get()}, null")):
                code.leave(f"ret ptr {python('ptr', 'PyLong_FromLongLong', f'i64 {_NO_MEMORY}')}")
        code.do(f"store ptr {data.get()}, ptr {code.address('ptr', arrays, k)}")
    job = python("ptr", "PyBytes_AsString", f"ptr {packed}")
    state = _State(code, _job_word(code, job, _STATE, "ptr"))
    is_shared = state.test("sgt", _job_word(code, job, _TASKS), 1)
    with code.when(is_shared), code.when(state.test("slt", state.get(WORKERS))):
        result = python("ptr", "PyObject_CallNoArgs", "ptr %start_workers")
        fail_on_null(result)
        code.do(f"call void {_python_address('Py_DecRef')}(ptr {result})")
    thread = python("ptr", "PyEval_SaveThread")
    with _standard_rounding(code):
        status = code(f"call i64 @launch(ptr {job}, ptr {arrays})")
    code.do(f"call void {_python_address('PyEval_RestoreThread')}(ptr {thread})")
    code.do(f"ret ptr {python('ptr', 'PyLong_FromLongLong', f'i64 {status}')}")
    return code.text()


def _launcher_text() -> str:
    code = Assembler("i64 @launch(ptr %job, ptr %arrays)")
    words = _job_word(code, "%job", _STATE, "ptr")
    tasks = _job_word(code, "%job", _TASKS)
    state, alone, done = _State(code, words), code.label(), code.label()
    code.exit_if(state.test("sle", tasks, 1), alone)
    code.exit_if(state.test("ne", state.update("xchg", _BUSY, 1)), alone)
    state.set(_JOB, code("ptrtoint ptr %job to i64"))
    state.set(_ARRAYS, code("ptrtoint ptr %arrays to i64"))
    for word, value in ((_DONE, 0), (_FAULT, 0), (LINGER, 1)):
        state.set(word, value)
    state.deal(tasks)
    state.set(_REMAINING, tasks, "seq_cst")
    start_team = state.get(START_TEAM)
    with code.when(state.test("ne", start_team)):  # of whatever size its owner has chosen
        start = code(f"inttoptr i64 {start_team} to ptr")
        code.do(f"call void {start}(ptr @member, ptr {words}, i32 0, i32 0)")
        code.leave(f"br label %{done}")
    helpers = code(f"sub i64 {tasks}, 1")
    helpers = code.call("i64", "llvm.smin.i64", ("i64", helpers), ("i64", state.get(WORKERS)))
    with code.count(0, helpers) as number:
        lock, asleep = state.worker(number)
        with code.when(state.test("ne", state.update("xchg", asleep, 0))):
            code.do(f"call void {_python_address('PyThread_release_lock')}(ptr {lock})")
    state.drain(state.get(WORKERS))
    waited = code.variable("i64", 0)
    with code.repeat() as finished:
        code.exit_if(state.test("eq", state.get(_DONE), tasks), finished)
        state.pause()
        waited.set(code(f"add i64 {waited.get()}, 1"))
        with code.when(state.test("sgt", waited.get(), _SPINS // 8)):
            code.call("i32", "sched_yield")  # the worker may be waiting for this processor
    code.enter(done)
    fault = state.get(_FAULT)
    state.set(_BUSY, 0)
    code.do(f"ret i64 {fault}")

    code.begin(alone)
    with code.count(0, tasks) as task, code.when(_run_task(code, "%job", "%arrays", task)):
        code.leave(f"ret i64 {_FAULTED}")
    code.do("ret i64 0")
    return code.text()


def _member_text() -> str:
    code = Assembler("void @member(ptr %state)")
    state = _State(code, "%state")
    ask = code(f"inttoptr i64 {state.get(MEMBER_NUMBER)} to ptr")
    number = code(f"zext i32 {code(f'call i32 {ask}()')} to i64")
    with code.when(state.test("sle", number, state.get(WORKERS))), _standard_rounding(code):
        state.drain(number)
    code.do("ret void")
    return code.text()


def _worker_text() -> str:
    code = Assembler("void @work(ptr %state)")
    state = _State(code, "%state")
    number = state.update("add", _NUMBERED, 1)
    lock, asleep = state.worker(number)
    with _standard_rounding(code), code.repeat():
        state.drain(number)
        again = code.label()
        with code.count(0, _SPINS):
            code.exit_if(state.test("sgt", state.get(_REMAINING)), again)
            with code.when(state.test("ne", state.get(LINGER))):
                state.pause()
        state.set(asleep, 1, "seq_cst")
        # Work that arrived just now is taken, unless its launcher already promised a wake-up.
        with code.when(state.test("sgt", state.get(_REMAINING))):
            code.exit_if(state.test("ne", state.update("xchg", asleep, 0)), again)
        code(f"call i32 {_python_address('PyThread_acquire_lock')}(ptr {lock}, i32 1)")
        code.enter(again)
    code.do("ret void")
    return code.text()
