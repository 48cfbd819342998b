import io
import random

import numpy as np
import onnx
import opinfo
import pytest
import torch
from exports import Function, assert_exports, exported, operators, run, with_table
from torch.nn import functional

import strew
from strew.runtime import ort

both_exporters = pytest.mark.parametrize(
    "exporter", [strew.torch.export, with_table], ids=["export", "table"]
)
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:index_reduce")
REDUCTIONS = ["sum", "prod", "mean", "amin", "amax"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def small(*shape, dtype=torch.float32):
    """Values whose sums and products are exact in any order."""
    return torch.randint(-1 if dtype.is_signed else 0, 3, shape).to(dtype)


def grouped(groups, count, width=3, dtype=torch.float32):
    """The last group gets no row."""
    ids = torch.randint(groups - 1, (count,))
    return small(groups, width, dtype=dtype), ids, small(count, width, dtype=dtype)


def scatters(program):
    return [name for name in operators(program) if name.startswith("Scatter")]


def every_reduction(table, ids, rows):
    spread = ids[:, None].expand_as(rows)
    names = [name for name in REDUCTIONS if name != "mean" or table.dtype != torch.bool]
    return [
        table.scatter_reduce(0, spread, rows, name, include_self=include_self)
        for name in names
        for include_self in (True, False)
    ]


@pytest.mark.parametrize("dtype", opinfo.DTYPES, ids=str)
@pytest.mark.parametrize("exporter", ["strew", "table"])
def test_a_sample_of_each_operator_from_pytorch(dtype, exporter):
    choose = random.Random(f"{dtype} {exporter}").choice
    # The exporters take turns, to keep this quick. `make opinfo` gives every sample to both.
    turn = (list(opinfo.DTYPES).index(dtype) + (exporter == "table")) % 2
    found = (opinfo.samples_of(name, dtype) for name in sorted(opinfo.OPERATORS)[turn::2])
    opinfo.check([choose(samples) for samples in found if samples], exporter, dynamic=True)


@pytest.mark.parametrize(
    "dtype",
    [torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.int8, torch.bool],
    ids=str,
)
def test_reductions_are_exact(dtype):
    examples = [grouped(*size, dtype=dtype) for size in [(5, 9), (7, 12), (3, 0)]]
    assert_exports(every_reduction, *examples)


@both_exporters
def test_extremes_keep_nan_and_infinity(exporter):
    def extremes(table, ids, rows):
        return [
            table.index_reduce(0, ids, rows, name, include_self=include_self)
            for name in ("amin", "amax")
            for include_self in (True, False)
        ]

    examples = [grouped(5, 9, 64), grouped(300, 2000, 64), grouped(300, 2000, 64)]
    for (table, ids, rows), odd in zip(examples, ["nan", "nan", "inf"], strict=True):
        rows[ids == 0], rows[ids == 1] = -torch.inf, torch.inf
        rows[3, 2], table[2, 1] = float(odd), float(odd)
    assert_exports(extremes, *examples, exporter=exporter)


@both_exporters
def test_repeated_rows_do_not_race(exporter):
    def writes(table, ids, rows):
        return table.index_add(0, ids, rows), table.index_put((ids,), rows, accumulate=True)

    assert_exports(writes, grouped(5, 9, 64), *[grouped(6, 20000, 64)] * 3, exporter=exporter)


def test_the_last_of_repeated_rows_wins():
    program = exported(lambda t, ids, rows: t.index_put((ids,), rows), grouped(20, 2, 64))
    table, ids, rows = grouped(6, 20000, 64)
    (result,) = run(program, (table, ids, rows))
    for row in range(5):
        assert (result[row] == rows[ids == row][-1].numpy()).all()


@both_exporters
def test_accumulating_into_every_row_is_not_folded_away(exporter):
    def accumulate(table, rows):
        return table.index_put((torch.arange(4),), rows, accumulate=True)

    assert_exports(accumulate, (small(4, 3), small(4, 3)), exporter=exporter, dynamic=False)


@both_exporters
def test_a_plain_scatter_is_one_node(exporter):
    args = small(3, 6), torch.randint(6, (3, 2)), small(3, 2)
    program = assert_exports(
        lambda x, i, src: x.scatter(1, i, src), args, exporter=exporter, dynamic=False
    )
    assert operators(program) == ["ScatterElements"]


def test_scalar_values_take_the_type_of_the_tensor():
    def fills(x, ids):
        pairs = [(torch.int64, 2**60 + 1), (torch.bool, True), (torch.half, 0.1), (torch.uint8, 7)]
        return [x.to(dtype).scatter(1, ids, value) for dtype, value in pairs]

    assert_exports(fills, (small(3, 6).abs(), torch.randint(6, (2, 4))))


@both_exporters
def test_slice_assignments_have_no_scatter(exporter):
    def assignments(x, n):
        count, results = n.shape[0], []
        for key in [
            (slice(None), slice(1, 3)),
            (slice(None, None, 2),),
            (slice(-2, None), slice(1, None, 3)),
            (slice(count, None),),
            (slice(1, count), 0),
            (..., -1),
        ]:
            results.append(x.clone())
            results[-1][key] = x[key] * 2 + 1
        return results, x.slice_scatter(x + 1), x.slice_scatter(x[::count] + 1, step=count)

    examples = [(small(rows, 7), small(count)) for rows, count in [(9, 3), (12, 5), (20, 2)]]
    assert not scatters(assert_exports(assignments, *examples, exporter=exporter))


@both_exporters
def test_mixed_subscripts(exporter):
    def subscripts(x, i, j, mask):
        results = []
        for key in [
            (i, slice(None), j),
            (slice(None), i[:, None], j),
            (slice(1, None), slice(None), i),
            (mask,),
            (mask, 1),
            (mask[:, 0], slice(None), j[:1]),
        ]:
            y, z = x.clone(), x.clone()
            y[key] = 7
            z[key] += 1
            results += [x[key], y, z]
        return results

    def make(size, count):
        i, j = torch.randperm(size)[:count] - size, torch.randperm(size)[:count]
        return small(size, size, size), i, j, torch.rand(size, size) < 0.5

    assert_exports(subscripts, make(5, 3), make(7, 4), exporter=exporter)


def test_a_mask_write_is_a_where():
    def masked(x, mask):
        y = x.clone()
        y[mask] = y[mask] * 2
        return y

    examples = [(small(n, 4), torch.rand(n) < 0.5) for n in (6, 11)]
    assert not {"NonZero", "ScatterND"} & set(operators(assert_exports(masked, *examples)))


def test_masks_of_single_elements_whether_regular_or_not():
    def masked(x, mask):
        y, z = x.clone(), x.clone()
        y[mask], z[mask] = y[mask] * 2, -0.0
        return y, z, x.masked_select(mask[:, :1])

    odd = torch.tensor([torch.nan, torch.inf, 1, -2])[torch.randint(4, (300, 200))]
    examples = [(odd, torch.rand(300, 200) < share) for share in (0.5, 0.001)]
    assert_exports(masked, *examples, (odd[:0], odd[:0] > 0))


def test_single_elements_are_looked_up_at_any_size():
    def lookups(x, i, grid):
        y = x.clone()
        y[:, 1::3] = x[:, :1]
        return y, x[:, i], x[:, grid], x.take(grid), x[0][i]

    sizes = [(4, 9, 3), (100, 80, 70), (3, 8, 0)]
    examples = [
        (small(h, w), *(torch.randint(-w, w, s) for s in [(n,), (n, 2)])) for h, w, n in sizes
    ]
    assert_exports(lookups, *examples)


def test_diagonal_views():
    def diagonals(x, ridge):
        y = x.clone()
        y.diagonal(dim1=1, dim2=2).add_(ridge)
        return (
            y,
            x.diagonal_scatter(x.diagonal(-1, 2, 0) * 2, -1, 2, 0),
        )

    assert_exports(diagonals, (small(3, 5, 5), small(5)), (small(4, 7, 7), small(7)))


@both_exporters
def test_bags_need_no_loop(exporter):
    def bags(weight, ids, offsets):
        plain = [functional.embedding_bag(ids, weight, offsets, mode=m) for m in ("sum", "max")]
        return plain, functional.embedding_bag(ids, weight, offsets, mode="sum", padding_idx=2)

    def make(count, *offsets):
        return small(9, 16), torch.randint(9, (count,)), torch.tensor(offsets)

    examples = make(7, 0, 3, 5), make(10, 0, 4, 4, 10), make(9000, *range(0, 9000, 30))
    assert "Loop" not in operators(assert_exports(bags, *examples, exporter=exporter))


@both_exporters
def test_weighted_counts_can_be_computed_on(exporter):
    def counts(ids, weights):
        return torch.bincount(ids, weights, minlength=4) * 2, torch.bincount(ids) + 1

    examples = [(torch.randint(bins, (n,)), small(n)) for bins, n in [(3, 9), (11, 30)]]
    assert_exports(counts, *examples, exporter=exporter)


def test_complex_numbers():
    def moves(real, ids, rows):
        table, rows = torch.complex(real, real + 1), torch.complex(rows, -rows)
        return table.index_add(0, ids, rows), table[ids], table.index_fill(0, ids, 1 + 2j)

    assert_exports(moves, grouped(5, 9), grouped(7, 4))


def test_indexing_inside_a_branch():
    def branches(table, ids, rows):
        def add(table, ids, rows):
            return table.index_add(0, ids, rows)

        def most(table, ids, rows):
            return table.index_reduce(0, ids, rows, "amax")

        return torch.cond(table[0, 0] > 0, add, most, (table, ids, rows))

    examples = grouped(5, 9), grouped(7, 12)
    examples[0][0][0, 0], examples[1][0][0, 0] = 1, -1
    assert_exports(branches, *examples)


@pytest.mark.parametrize(
    "options", [{"opset_version": 17}, {"opset_version": 23}, {"optimize": False}], ids=str
)
def test_the_exporters_options(options):
    program = assert_exports(every_reduction, grouped(5, 9), grouped(7, 12), **options)
    assert program.model.opset_imports[""] == options.get("opset_version", 20)


def test_a_target_without_scatters():
    examples = grouped(5, 9), grouped(7, 12)
    assert not scatters(assert_exports(every_reduction, *examples, target="no-scatter"))


class Cache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(6, 3))
        self.steps, self.history = 0, []
        self.scale = torch.nn.Parameter(torch.ones(3))

    def forward(self, ids, rows):
        self.steps += 1
        self.history.append(1)
        return self.seen.index_add_(0, ids, rows) * self.scale


def test_the_comparison_leaves_the_module_as_it_was():
    module = Cache().eval()
    strew.torch.export(module, grouped(6, 9)[1:], verbose=False, verify=False)
    traced = module.steps, len(module.history)
    module = Cache().eval()
    strew.torch.export(torch.nn.DataParallel(module), grouped(6, 9)[1:], verbose=False)
    assert not module.seen.any() and (module.steps, len(module.history)) == traced


def test_races_and_rounding_in_eager_pytorch_are_no_mismatch():
    def noisy(table, ids, rows):
        return table.index_put((ids,), rows), rows.double() * 0.1, rows.softmax(-1).sum(-1) - 1

    assert "ScatterND" in operators(
        exported(noisy, (*grouped(50, 9000, 8)[:2], torch.randn(9000, 8)))
    )


def test_an_exported_program_is_saved_to_a_path_or_a_stream(tmp_path):
    traced = torch.export.export(Function(lambda t, i, r: t.index_add(0, i, r)), grouped(5, 9))
    stream = io.BytesIO()
    for destination in (tmp_path / "model.onnx", stream):
        strew.torch.export(traced, f=destination, verbose=False)
    for model in (onnx.load(tmp_path / "model.onnx"), onnx.load_from_string(stream.getvalue())):
        assert "ScatterElements" in [node.op_type for node in model.graph.node]


def test_a_mismatch_raises_and_writes_nothing(tmp_path):
    wrong = {torch.ops.aten.neg.default: lambda self: self + 1}
    with pytest.raises(strew.MismatchError, match="differs from eager PyTorch"):
        exported(torch.neg, [small(4) + 5], f=tmp_path / "m.onnx", custom_translation_table=wrong)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda t, i, r: t.index_add(0, i + 100, r), "out of"),
        (lambda t, i, r: t.index_add(0, i, r[:, :2]), "shape"),
        (lambda t, i, r: t.index_add(0, i, r.double()), "type|float64"),
        (lambda t, i, r: t.index_reduce(0, i, r, "median"), "median"),
        (lambda t, i, r: t.to(torch.int8).index_fill(0, i, 300), "300|overflow"),
    ],
)
def test_what_eager_refuses_is_refused(function, message):
    with pytest.raises(strew.StrewError, match=message):
        exported(function, grouped(5, 9), dynamic=False)


def test_an_export_is_read_again_as_its_plain_scatters():
    def layer(x, i):
        ids = i[:, None].expand(-1, 64)
        top = torch.zeros_like(x).scatter_reduce(0, ids, x[i.flip(0)], "amax", include_self=False)
        return top.index_add(0, i, top[i])

    x, i = torch.randint(9, (50, 64)).float(), torch.randint(50, (3000,))
    model = exported(layer, (x, i)).model_proto
    assert "If" in {node.op_type for node in model.graph.node}
    x[3, 5] = torch.nan
    feed = {"args_0": x.numpy(), "args_1": i.numpy()}
    session, plain = strew.Session(model), strew.optimize(model, target="no-scatter")
    assert "max=" in str(session.describe()) and not plain.report.remaining
    assert not any(scatter.warnings for scatter in strew.optimize(model).report.scatters)
    guarded = strew.optimize(model, target="openvino")
    assert "TopK" not in guarded.report.operators_after
    others = (ort.reference(other.model).run(feed) for other in (plain, guarded))
    for result in (session.run(None, feed), *others):
        np.testing.assert_array_equal(result[0], layer(x, i))
