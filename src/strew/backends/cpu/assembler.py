"""Writes one LLVM function as text, with loops and branches as `with` blocks."""

import contextlib
import itertools
from collections.abc import Iterator

Operand = str | int


class Assembler:
    def __init__(self, signature: str) -> None:
        self._signature = signature
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._declarations: set[str] = set()
        self._numbers = itertools.count()

    def __call__(self, instruction: str) -> str:
        """Add an instruction, and give the name of its result."""
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"  {name} = {instruction}")
        return name

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def call(self, result: str, function: str, *args: tuple[str, Operand]) -> str:
        """Call an intrinsic or an outside function. Each argument is a type and a value."""
        self._declarations.add(f"declare {result} @{function}({', '.join(t for t, _ in args)})")
        text = f"call {result} @{function}({', '.join(f'{t} {value}' for t, value in args)})"
        if result == "void":
            self.do(text)
            return ""
        return self(text)

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def begin(self, label: str) -> None:
        self._lines.append(f"{label}:")

    def enter(self, label: str) -> None:
        self.do(f"br label %{label}")
        self.begin(label)

    def leave(self, instruction: str) -> None:
        """End a block early, with a return or a jump."""
        self.do(instruction)
        self.begin(self.label())

    def variable(self, type_: str, initial: Operand) -> "Variable":
        name = f"%v{next(self._numbers)}"
        self._slots.append(f"  {name} = alloca {type_}")
        variable = Variable(self, name, type_)
        variable.set(initial)
        return variable

    @contextlib.contextmanager
    def when(self, condition: str) -> Iterator[None]:
        taken, after = self.label(), self.label()
        self.do(f"br i1 {condition}, label %{taken}, label %{after}")
        self.begin(taken)
        yield
        self.enter(after)

    @contextlib.contextmanager
    def repeat(self) -> Iterator[str]:
        """An endless loop. Gives the label that `exit_if` leaves it by."""
        top, after = self.label(), self.label()
        self.enter(top)
        yield after
        self.do(f"br label %{top}")
        self.begin(after)

    def exit_if(self, condition: str, label: str) -> None:
        stay = self.label()
        self.do(f"br i1 {condition}, label %{label}, label %{stay}")
        self.begin(stay)

    @contextlib.contextmanager
    def advance(self, position: "Variable", stop: Operand, step: int = 1) -> Iterator[str]:
        """Loop for as long as a whole step fits between `position` and `stop`."""
        with self.repeat() as after:
            current = position.get()
            following = self(f"add nsw i64 {current}, {step}")
            self.exit_if(self(f"icmp sgt i64 {following}, {stop}"), after)
            yield current
            position.set(following)

    def count(self, start: Operand, stop: Operand) -> contextlib.AbstractContextManager[str]:
        return self.advance(self.variable("i64", start), stop)

    @contextlib.contextmanager
    def count_down(self, start: Operand, stop: Operand) -> Iterator[str]:
        """The steps of `count`, from the last to the first."""
        mirror = self(f"sub i64 {self(f'add i64 {start}, {stop}')}, 1")
        with self.count(start, stop) as step:
            yield self(f"sub i64 {mirror}, {step}")

    def address(self, type_: str, base: str, offset: Operand) -> str:
        return self(f"getelementptr {type_}, ptr {base}, i64 {offset}")

    def text(self) -> str:
        body = [f"define {self._signature} nounwind {{", *self._slots, *self._lines, "}"]
        return "\n".join([*sorted(self._declarations), *body])


class Variable:
    """A value that changes. LLVM moves it into registers."""

    def __init__(self, code: Assembler, name: str, type_: str) -> None:
        self._code, self.address, self._type = code, name, type_

    def get(self) -> str:
        return self._code(f"load {self._type}, ptr {self.address}")

    def set(self, value: Operand) -> None:
        self._code.do(f"store {self._type} {value}, ptr {self.address}")
