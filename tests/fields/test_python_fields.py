"""Fields that users write by subclassing `sl.Field`."""

import os
import pickle
import threading

import numpy as np
import pytest
import torch

import shardline as sl
from helpers import load, output_of, python, real_rows, write_samples

WAYS = {
    "threads": {"threads": 3},
    "workers": {"num_workers": 2},
    "transform": {"transform": dict},
    "transform in workers": {"transform": dict, "num_workers": 1},
}
ways = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


class Calls(sl.Field):
    """Gives what a function makes of the sample's number and the generator."""

    def __init__(self, function, ext="txt", **options):
        super().__init__(ext, **options)
        self.function = function

    def decode(self, data, rng):
        assert isinstance(data, memoryview)
        return self.function(int(data), rng)


class Squares(sl.Field):
    def decode(self, data, rng):
        return np.array([int(data) ** 2])


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    samples = [{"txt": n, "cls": n, **({"odd.txt.gz": n} if n % 2 else {})} for n in range(24)]
    return write_samples(tmp_path_factory.mktemp("fields") / "s", samples)


@ways
def test_arrays_of_one_shape_are_stacked_and_all_else_is_a_list(shards, way):
    fields = {
        "same": Calls(lambda n, _: np.full((2, 3), n, ">i2").T),
        "tensor": Calls(lambda n, _: torch.full((2,), n, dtype=torch.bfloat16)),
        "scalar": Calls(lambda n, _: np.float32(n)),
        "ragged": Calls(lambda n, _: np.arange(n)),
        "types": Calls(lambda n, _: np.zeros(1, "f4" if n else "i4")),
        "objects": Calls(lambda n, _: [None, {"n": n}, "text", n][n]),
        "numbers": Calls(lambda n, _: n),
        "masked": Calls(lambda n, _: np.ma.masked_less([n], 2)),
        "label": sl.Int("cls"),
    }
    batch = sl.Loader(shards, 4, fields=fields, **way).peek()
    numbers = torch.arange(4)
    torch.testing.assert_close(batch["same"], numbers.short().view(4, 1, 1).expand(4, 3, 2))
    torch.testing.assert_close(batch["tensor"], numbers.bfloat16().view(4, 1).expand(4, 2))
    torch.testing.assert_close(batch["scalar"], numbers.float())
    assert [row.tolist() for row in batch["ragged"]] == [[], [0], [0, 1], [0, 1, 2]]
    assert [row.dtype for row in batch["types"]] == [torch.int32] + [torch.float32] * 3
    assert batch["objects"] == [None, {"n": 1}, "text", 3]
    assert [row.tolist() for row in batch["masked"]] == [[None], [None], [2], [3]]
    assert batch["numbers"] == batch["label"].tolist() == [0, 1, 2, 3]


def test_draws_depend_on_the_seed_epoch_row_and_name_alone(shards):
    def draws(batch_size, epoch=0, name="x", others=(), **options):
        fields = {it: Calls(lambda _, rng: rng.random(1)) for it in (*others, name)}
        loader = load(shards, batch_size, fields=fields, **options)
        loader.set_epoch(epoch)
        return {int(n): float(x[0]) for it in loader for n, x in zip(it["__index__"], it[name], strict=True)}

    first = draws(4)
    assert len(set(first.values())) == 24
    for way in WAYS.values():
        assert draws(6, shuffle=True, others="ab", **way) == first
    assert draws(3, rank=1, world_size=2).items() <= first.items()
    for other in (draws(4, epoch=1), draws(4, seed=1), draws(4, name="y")):
        assert not set(other.values()) & set(first.values())


@ways
def test_skip_replaces_the_whole_sample(shards, way):
    def refuse_fives(number, _):
        if number % 5 == 0:
            raise sl.Skip("a five")
        return {"n": number}

    loader = load(shards, 4, fields={"label": sl.Int("cls"), "x": Calls(refuse_fives)}, max_skipped=1, **way)
    batches = list(loader)
    assert real_rows(batches) == [n for n in range(24) if n % 5]
    assert all([row["n"] for row in it["x"]] == it["label"].tolist() for it in batches)
    assert loader.stats().bad_samples == 5
    with pytest.raises(sl.DataError, match="max_skipped"):
        list(load(shards, 4, fields={"x": Calls(refuse_fives)}, **way))


@ways
def test_another_exception_is_never_skipped_and_names_its_sample(shards, way):
    loader = iter(load(shards, 4, fields={"x": Calls(lambda n, _: 1 // (n - 9))}, on_error="skip", **way))
    assert len([next(loader), next(loader)]) == 2
    with pytest.raises(ZeroDivisionError) as raised:
        next(loader)
    assert 'sample "s9": field "x"' in raised.value.__notes__[0]


def test_a_default_stands_in_and_a_gzipped_member_is_plain(shards):
    fields = {
        "x": Squares("odd.txt", default=np.array([-1])),
        "y": Calls(lambda n, _: n, "odd.txt", default=None),
    }
    batch = load(shards, 4, fields=fields).peek()
    assert (batch["x"].tolist(), batch["y"]) == ([[-1], [1], [-1], [9]], [None, 1, None, 3])
    with pytest.raises(sl.DataError, match=r"there is no odd\.txt member"):
        load(shards, 4, fields={"x": Squares("odd.txt")}).peek()


def test_the_threads_last_and_workers_are_used(shards):
    local = threading.local()

    def place(number, _):
        local.calls = getattr(local, "calls", 0) + 1
        return os.getpid(), local.calls

    rows = [row for batch in load(shards, 2, fields={"x": Calls(place)}, threads=1) for row in batch["x"]]
    assert rows == [(os.getpid(), call) for call in range(1, 25)]
    pids = {
        pid for batch in load(shards, 2, fields={"x": Calls(place)}, num_workers=2) for pid, _ in batch["x"]
    }
    assert len(pids - {os.getpid()}) == 2


def test_a_loader_with_one_can_be_pickled(shards):
    loader = pickle.loads(pickle.dumps(load(shards, 3, fields={"x": Squares("txt")})))
    assert loader.peek()["x"].tolist() == [[0], [1], [4]]


def test_python_exits_cleanly_while_one_is_decoding(shards):
    code = """
        import time
        class Slow(sl.Field):
            def decode(self, data, rng):
                time.sleep(0.3 * bool(int(data)))
        batches = iter(sl.Loader(sys.argv[1], 1, fields={"x": Slow("txt")}, arrays="numpy", threads=2))
        print(next(batches)["x"])
    """
    assert output_of(python(code, shards)) == "[None]\n"


def test_mistakes_say_what_to_do(shards):
    class NoMember(Squares):
        def __init__(self):
            pass

    class OnText(sl.Text):
        def decode(self, data, rng):
            return 0

    for field, message in [
        (NoMember(), r"super\(\)"),
        (sl.Field("txt"), "a method decode"),
        (OnText("txt"), "never run"),
    ]:
        with pytest.raises(TypeError, match=message):
            load(shards, 1, fields={"x": field})
