"""torch's tensors and Polars' frames, on their way to another process and back."""

import datetime
import decimal

import pytest
from support import work

from towline import TowlineError, launch
from towline.executors.remote import pickling
from towline.guards.context import libraries

LARGE = 400_000  # elements: through shared memory, whatever the type
sizes = pytest.mark.parametrize("size", [12, LARGE])


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def pl():
    return pytest.importorskip("polars")


@pytest.fixture
def echo(processes):
    return lambda value: work.call(processes, work.identity, value)


def sent(value):
    """The bytes in the pickle, and those beside it."""
    libraries.wake_for_export()
    payload = pickling.pack(value)
    return payload.size, sum(buffer.nbytes for buffer in payload.buffers)


@sizes
def test_every_dtype_arrives_bit_for_bit(torch, echo, size):
    names = "bool uint8 int16 uint16 int64 float16 bfloat16 float64 complex64 float8_e4m3fn"
    for name in names.split():
        tensor = torch.arange(size).remainder(100).to(getattr(torch, name))
        got = echo(tensor)
        assert (type(got), got.dtype, got.shape) == (torch.Tensor, tensor.dtype, tensor.shape)
        assert torch.equal(got.view(torch.uint8), tensor.view(torch.uint8))


@sizes
def test_strides_are_kept(torch, echo, size):
    base = torch.arange(float(size)).reshape(-1, 2, 2, 1)
    views = base.permute(2, 0, 3, 1), base[1:], base[::2], base.expand(-1, -1, -1, 5), base[0, 0, 0]
    for view in *views, base.to(memory_format=torch.channels_last), base[:0], base.sum():
        got = echo(view)
        assert got.stride() == view.stride()
        assert torch.equal(got, view)


def test_a_large_tensor_is_not_copied_into_the_pickle(torch):
    inside, beside = sent({"x": torch.ones(LARGE)})
    assert inside < 1000
    assert beside == 4 * LARGE


def test_a_row_or_a_column_leaves_the_rest_of_its_tensor_behind(torch, echo):
    table = torch.arange(4_000_000.0).reshape(2000, 2000)
    for part in table[7], table[:, 7], [table[0], table[-1]]:
        assert sum(sent(part)) < 20_000
    assert torch.equal(echo(table[:, 7]), table[:, 7])


@sizes
def test_tensors_that_share_memory_still_do(torch, processes, size):
    def write(whole, tail, same, other):
        tail[-1] = 5
        same[0] = 7
        return whole[-1].item(), whole[0].item(), other[-1].view(torch.float32).item(), whole, tail

    whole = torch.zeros(size)
    others = whole[3:], whole.detach(), whole[1:].view(torch.int32)
    *seen, back, tail = work.call(processes, write, whole, *others)
    assert seen == [5, 7, 5]
    assert not whole.any()
    tail[0] = 9
    assert back[3] == 9


@sizes
def test_a_parameter_keeps_its_class_its_gradient_and_its_attributes(torch, echo, size):
    weight = torch.nn.Parameter(torch.ones(size))
    weight.label = "w"
    (2 * weight).sum().backward()
    frozen = torch.nn.Parameter(torch.ones(size), requires_grad=False)
    got = echo([weight, frozen, torch.ones(size, requires_grad=True)])
    assert [type(each).__name__ for each in got] == ["Parameter", "Parameter", "Tensor"]
    assert [each.requires_grad for each in got] == [True, False, True]
    assert got[0].label == "w"
    assert torch.equal(got[0].grad, weight.grad)


def test_a_model_and_its_state_dict_keep_their_tied_weights(torch, echo):
    model = torch.nn.Sequential(torch.nn.Embedding(1000, 100), torch.nn.Linear(100, 1000))
    model[1].weight = model[0].weight
    copy, state = echo(model), echo(model.state_dict())
    assert copy[0].weight is copy[1].weight
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    assert torch.equal(copy(torch.arange(3)), model(torch.arange(3)))
    copy.load_state_dict(state)
    copy(torch.arange(3)).sum().backward()
    torch.optim.SGD(copy.parameters(), 0.1).step()
    assert not torch.equal(copy[0].weight, model[0].weight)


@pytest.mark.filterwarnings("ignore")
def test_the_rarer_kinds_of_tensor_arrive_too(torch, echo):
    class Tagged(torch.Tensor):
        pass

    plain = torch.arange(float(LARGE))
    assert torch.equal(echo(plain.to_sparse()).to_dense(), plain)
    assert torch.equal(echo((plain * 1j).conj()), plain * -1j)
    assert echo(plain.to("meta")).is_meta
    tagged = echo(plain.as_subclass(Tagged))
    assert type(tagged) is Tagged
    assert torch.equal(tagged, plain)


def test_a_result_is_not_overwritten_by_later_calls(torch, processes):
    results = [work.call(processes, torch.full, (LARGE,), n) for n in range(6)]
    assert [each.unique().tolist() for each in results] == [[n] for n in range(6)]


def test_a_tensor_that_is_resized_while_it_is_queued_fails_its_task(torch, make_processes, gate):
    go, tensor = launch.options(on=make_processes()), torch.ones(LARGE)
    go(gate.hold)
    gate.reached()
    task = go(torch.sum, tensor)
    tensor.resize_(100 * LARGE)
    gate.open()
    with pytest.raises(TowlineError, match="resized"):
        task.result()


@pytest.mark.parametrize("library", ["torch", "polars"])
def test_a_worker_may_first_import_the_library_for_an_argument(make_processes, caplog, library):
    module = pytest.importorskip(library)
    value = module.ones(LARGE) if library == "torch" else module.repeat(1, LARGE, eager=True)
    work.call(make_processes(), work.identity, value)
    assert caplog.records == []


def test_a_tensor_reaches_every_pool(torch, pool):
    whole = torch.arange(float(LARGE))
    assert torch.equal(work.call(pool, torch.add, whole, whole.flip(0)), whole * 0 + LARGE - 1)


def test_a_large_polars_frame_arrives_with_every_type(pl, echo):
    n = pl.int_range(100_000, eager=True)
    columns = {
        "id": n.set_sorted(),
        "missing": (n * 0.5).set(n % 7 == 0, None),
        "flag": n % 2 == 0,
        "text": n.cast(pl.String) + "-" * 20,
        "bytes": n.cast(pl.String).cast(pl.Binary),
        "kind": (n % 3).cast(pl.String).cast(pl.Categorical),
        "grade": (n % 2).cast(pl.String).cast(pl.Enum(["1", "0"])),
        "time": n.cast(pl.Datetime("ns", "Europe/Paris")),
        "day": n.cast(pl.Date),
        "span": n.cast(pl.Duration("ms")),
        "clock": pl.Series([datetime.time(1, 2)] * len(n)),
        "price": pl.Series([decimal.Decimal("1.25")] * len(n), dtype=pl.Decimal(10, 2)),
        "list": pl.Series([[1, 2], None] * (len(n) // 2)),
        "pair": pl.Series([[1, 2]] * len(n), dtype=pl.Array(pl.Int8, 2)),
        "record": pl.DataFrame({"a": n, "b": n.cast(pl.String)}).to_struct(),
        "nothing": pl.Series([None] * len(n)),
    }
    frame = pl.DataFrame(columns)
    for value in frame, frame[10:90_000], pl.concat([frame, frame], rechunk=False), frame.head(3):
        got = echo(value)
        assert got.schema == value.schema
        assert got.equals(value)
        if hasattr(pl, "CompatLevel"):  # else Polars pickles every frame itself, and drops these
            assert got["id"].flags == value["id"].flags
    assert echo(frame["text"]).equals(frame["text"], check_names=True)


def test_a_large_polars_frame_keeps_an_empty_column_name(pl, echo):
    if not hasattr(pl, "CompatLevel"):
        pytest.skip("this Polars pickles every frame itself, and renames such a column")
    n = pl.int_range(100_000, eager=True)
    assert echo(pl.DataFrame({"": n, "column_0": n})).columns == ["", "column_0"]


def test_a_large_polars_frame_is_not_copied_into_the_pickle(pl):
    pytest.importorskip("pyarrow")
    if not hasattr(pl, "CompatLevel"):
        pytest.skip("this Polars cannot give its buffers to Arrow")
    n = pl.int_range(1_000_000, eager=True)
    frame = pl.DataFrame({"n": n, "text": n.cast(pl.String) + "-" * 20})
    inside, beside = sent(frame)
    assert inside < beside / 20
    assert sum(sent(frame[:10_000])) < beside / 20
