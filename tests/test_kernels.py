"""Compiled kernels against the interpreter, under every schedule."""

import numpy as np
import pytest
from cases import cases
from helpers import DEVICE, assert_same, build, run
from hypothesis import given, settings
from hypothesis import strategies as st

import strew
from strew.arrays.operands import as_array, as_tensor
from strew.backends.cpu import arithmetic, codegen, jit, kernel
from strew.backends.cpu.machine import Cpu
from strew.backends.cpu.threads import pool
from strew.backends.gpu import machine as gpu
from strew.backends.gpu import schedules as gpu_schedules
from strew.backends.shared import actions
from strew.backends.shared.compiler import Compiler
from strew.ir import algebra, dtypes, facts, interpreter, printer
from strew.ir.expr import Buffer, Op
from strew.ir.statements import Gather


def compiled(statement, env, threads=1):
    """With no number of threads, on Triton's kernels."""
    env, machine = dict(env), Cpu(pool(threads or 1))
    if threads is None:
        machine = gpu.Gpu(DEVICE)
        env.update(
            (k, as_tensor(v).to(DEVICE)) for k, v in list(env.items()) if isinstance(k, Buffer)
        )
    with np.errstate(all="ignore"):
        actions.perform(Compiler(machine).compile(statement).bind(env), env)
    return env[statement.out] if threads else as_array(env[statement.out].cpu())


def check(case, threads):
    print(printer.show_statement(case.statement))
    try:
        expected = interpreter.run(case.statement, case.env)
    except strew.BadIndexError:
        if case.updates.size:
            with pytest.raises(actions.IndexFault):
                compiled(case.statement, case.env, threads)
        return
    actual = compiled(case.statement, case.env, threads)
    if expected.dtype.kind == "c":  # NumPy divides by multiplying with a reciprocal
        np.testing.assert_allclose(actual, expected, rtol=1e-6)
    else:
        assert_same(actual, expected)


@given(cases(scatter=False), st.sampled_from([1, 3]))
def test_gathers_match_the_interpreter(low_thresholds, case, threads):
    check(case, threads)


@settings(max_examples=settings().max_examples * 3)
@given(cases(scatter=True), st.sampled_from([1, 3]))
def test_scatters_match_the_interpreter(low_thresholds, case, threads):
    check(case, threads)


@given(cases(scatter=True))
def test_small_scatters_match_the_interpreter(case):
    check(case, 2)


@given(cases(scatter=False))
def test_gathers_match_the_interpreter_on_triton(case):
    check(case, None)


@settings(max_examples=settings().max_examples * 2)
@given(cases(scatter=True), st.booleans())
def test_scatters_match_the_interpreter_on_triton(low_thresholds, monkeypatch, case, compacts):
    monkeypatch.setattr(gpu_schedules, "_SMALL_RESULT", -100 if compacts else 100)
    check(case, None)


SCATTER_ROWS = 'column = Unsqueeze(ids, one)  y = ScatterND<reduction="add">(x, column, u)'


@pytest.mark.parametrize(
    ("rows", "updates", "width", "pattern"),
    [
        (3000, 40_000, 64, "uniform"),
        (3000, 40_000, 100, "sorted"),
        (3000, 40_000, 16, "hub"),
        (3000, 40_000, 64, "equal"),
        (7, 40_000, 32, "uniform"),
        (1000, 300_000, 1, "uniform"),
        (200_000, 300_000, 1, "uniform"),
        (70_000, 900_000, 1, "sorted"),
        (100_000, 2000, 24, "uniform"),
    ],
)
def test_the_same_bits_on_any_number_of_threads(rows, updates, width, pattern):
    rng = np.random.default_rng(0)
    ids = rng.integers(0, rows, updates)
    ids = {"sorted": np.sort(ids), "hub": np.where(ids % 3, ids, 5), "equal": ids * 0}.get(
        pattern, ids
    )
    feed = {"x": rng.random((rows, width), "f"), "ids": ids, "u": rng.random((updates, width), "f")}
    results = [run(SCATTER_ROWS, feed, n, constants={"one": [1]})[0] for n in (1, 2, 7, 2)]
    for result in results[1:]:
        assert result.tobytes() == results[0].tobytes()
    expected = feed["x"].astype(np.float64)
    np.add.at(expected, ids, feed["u"])
    np.testing.assert_allclose(results[0], expected, rtol=1e-5)


def test_new_sizes_compile_a_bounded_number_of_kernels():
    rng = np.random.default_rng(0)

    def feed(rows, width):
        ids = rng.integers(0, rows, 3 * rows)
        return {"x": np.zeros((rows, width), "f"), "ids": ids, "u": np.ones((len(ids), width), "f")}

    session = strew.Session(build(SCATTER_ROWS, feed(2, 2), constants={"one": [1]}))
    for width in range(20, 20 + kernel.MAX_WIDTHS):
        for rows in (5, 3000):
            session.run(None, feed(rows, width))
    session.run(None, feed(3000, 30))
    before = jit.Compiled.count
    for rows in [*range(2, 30), *range(3001, 3031)]:
        given = feed(rows, 17 + rows % 50)
        counts = np.bincount(given["ids"], minlength=rows)
        assert_same(session.run(None, given)[0][:, -1], counts.astype("f"))
    assert jit.Compiled.count == before


def elementwise(compute, array):
    source = Buffer("x", array.dtype, [None])
    value = compute(facts.element(source))
    gather = Gather(Buffer("y", value.dtype, source.shape), value)
    return compiled(gather, {source: array, source.shape[0]: len(array)})


def test_exp_is_within_two_units_in_the_last_place():
    x = np.concatenate([np.linspace(-110, 95, 200_003), [np.inf, -np.inf, 0, 1e30]]).astype("f")
    with np.errstate(over="ignore"):
        expected = np.exp(x.astype(np.float64)).astype("f")
    np.testing.assert_array_max_ulp(elementwise(lambda v: algebra.apply(Op.EXP, v), x), expected, 2)
    assert np.isnan(elementwise(lambda v: algebra.apply(Op.EXP, v), np.float32([np.nan])))


@pytest.mark.parametrize("dtype", [dtypes.FLOAT16, dtypes.BFLOAT16])
@pytest.mark.parametrize("in_hardware", [True, False])
def test_sixteen_bit_floats_convert_exactly(monkeypatch, dtype, in_hardware):
    if not in_hardware:
        monkeypatch.setattr(arithmetic, "_has_half_conversions", lambda: False)
    codegen.compile_nest.cache_clear()
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    wide = every.astype("f")
    assert_same(elementwise(lambda v: algebra.cast(v, dtypes.FLOAT32), every), wide)
    with np.errstate(all="ignore"):
        ties = wide[:-1] / 2 + wide[1:] / 2
        between = np.concatenate(
            [wide, ties, np.nextafter(ties, 0), np.float32([65520, 1e9, 1e-9])]
        )
        assert_same(elementwise(lambda v: algebra.cast(v, dtype), between), between.astype(dtype))
    codegen.compile_nest.cache_clear()


@pytest.mark.parametrize("places", [[0] * 6, [1, 1, 1, 0, 0, 0]])
@pytest.mark.parametrize("width", [1, 8])
def test_consecutive_updates_of_one_known_place(places, width):
    feed = {"x": np.zeros((2, width), "f"), "u": np.ones((6, width), "f")}
    (y,) = run(SCATTER_ROWS, feed, constants={"one": [1], "ids": places}, static=True)
    assert_same(y[:, 0], np.bincount(places, minlength=2).astype("f"))
