"""Every view of a dataset under every pair of a loader's features: it is right, or is refused with a reason."""

import functools
import io
import itertools
import pickle

import numpy as np
import pytest

import shardline as sl
from helpers import load, tool, write_samples
from scripted import Scripted
from token_models import IGNORED, documents, random_lengths

SAMPLES, BATCH, STEPS, ROW, LAYER_SHIFT = 150, 4, 7, 16, 100_000
DOCUMENTS = documents(random_lengths(0, SAMPLES, 8))

SAMPLE_VIEWS = {
    "dataset": lambda data, layer: data,
    "subset": lambda data, layer: data.subset(data.column("length") > 3),
    "joined subset": lambda data, layer: data.join(layer).subset(range(1, SAMPLES, 2)),
    "concatenation": lambda data, layer: sl.Dataset([data.subset(range(40)), data.join(layer)]),
    "blend of joined subsets": lambda data, layer: sl.Blend(
        {"low": data.join(layer).subset(range(70)), "high": data.subset(range(70, SAMPLES))}
    ),
}
TOKEN_VIEWS = {
    "windows of a subset": lambda data, layer: sl.Windows(data.subset(range(0, SAMPLES, 2)), ROW),
    "subset of joined packs": lambda data, layer: sl.Packed(data.join(layer), ROW).subset(range(5, 66)),
    "concatenated rows": lambda data, layer: sl.Dataset(
        [sl.Packed(data, ROW), sl.Windows(data.join(layer), ROW)]
    ),
    "blend of packs and windows": lambda data, layer: sl.Blend(
        {"packs": sl.Packed(data, ROW), "windows": sl.Windows(data.join(layer), ROW)},
        changes={12: {"packs": 1, "windows": 2}},
    ),
}
VIEWS = {**SAMPLE_VIEWS, **TOKEN_VIEWS, "stream": lambda data, layer: data}

OPTIONS = {
    "buckets": {"buckets": sl.Buckets("length", window=20)},
    "budget": {"buckets": sl.Buckets("length", budget=max(map(len, DOCUMENTS)), window=20)},
    "in order": {"shuffle": False},
    "full shuffle": {"shuffle": "full"},
    "steps": {"steps": STEPS},
    "drop_last": {"drop_last": True},
    "accumulation": {"global_batch_size": 6 * BATCH},
    "workers": {"transform": dict, "num_workers": 1},
    "batch_transform": {"batch_transform": dict},
    "skipping": {"on_error": "skip"},
}
FEATURES = [*OPTIONS, "cached store", "ranks", "pickle", "seek"]
ONE_ARGUMENT = [{"buckets", "budget"}, {"in order", "full shuffle"}]
PAIRS = [set(it) for it in itertools.combinations(FEATURES, 2) if set(it) not in ONE_ARGUMENT]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    write_samples(folder / "base", [{"tokens.npy": it} for it in DOCUMENTS])
    write_samples(folder / "shifted", [{"tokens.npy": it + LAYER_SHIFT} for it in DOCUMENTS])
    tool("layer", folder / "base", folder / "shifted", folder / "layer")
    with Scripted(folder) as server:
        yield server


def refusal(view, pair):
    """Words of the reason, if the pair cannot work."""
    has_buckets = bool({"buckets", "budget"} & pair)
    if view == "stream" and (has_buckets or "full shuffle" in pair):
        return "stream"
    if view == "stream" and "ranks" in pair and "steps" not in pair:
        return "steps="
    if view.startswith("blend") and "budget" in pair and "steps" not in pair:
        return "steps="
    return None


def opened(store, view, pair):
    if "cached store" in pair:
        root, options = store.url, {"cache": store.folder / "cache"}
    else:
        root, options = store.folder, {}
    data = sl.Dataset(f"{root}/base", stream=view == "stream", **options)
    return VIEWS[view](data, f"{root}/layer")


def fields_for(has_rows_of_tokens):
    return sl.causal_lm() if has_rows_of_tokens else {"input_ids": sl.Array("tokens.npy", pad=0)}


def loaders(data, view, pair):
    options = {"fields": fields_for(view in TOKEN_VIEWS), "shuffle": True, "threads": 2}
    for feature in sorted(pair & set(OPTIONS)):
        options |= OPTIONS[feature]
    ranks = 3 if "ranks" in pair else 1
    return [load(data, BATCH, rank=rank, world_size=ranks, **options) for rank in range(ranks)]


def check_boundaries(batch):
    """The arguments for attention must describe the rows that the batch has."""
    positions = batch["position_ids"].ravel()
    starts = np.flatnonzero(positions == 0)
    assert batch["use_cache"] is False
    assert batch["cu_seq_lens_q"].tolist() == [*starts, len(positions)]
    assert batch["max_length_q"] == positions.max() + 1
    assert (batch["labels"].ravel()[starts] == IGNORED).all()


def rows_of(batch, has_documents):
    """Each row's source, number, tokens, and whether it only fills the batch."""
    sources = batch.get("__source__", np.zeros_like(batch["__index__"])).tolist()
    tokens = [row[row > 0].tolist() for row in batch["input_ids"]]
    if has_documents:
        check_boundaries(batch)
    return list(zip(sources, batch["__index__"].tolist(), tokens, batch["__pad__"].tolist(), strict=True))


def stored_tokens(data, view):
    """Looks a row up without a loader."""

    @functools.cache
    def look_up(source, number):
        if view == "stream":
            return DOCUMENTS[number].tolist()
        rows = list(data.sources.values())[source] if isinstance(data, sl.Blend) else data
        tokens = np.load(io.BytesIO(rows[number]["tokens.npy"]))
        return tokens[tokens > 0].tolist()

    return look_up


def rest_after_two_steps(first, second, view, pair):
    """What the second loader gives from the place that the first has reached."""
    first.set_epoch(0)
    list(itertools.islice(first, 2))
    if "seek" in pair:
        second.seek(2)
    else:
        second.load_state_dict(first.state_dict())
    if "pickle" in pair:
        second = pickle.loads(pickle.dumps(second))
    return [rows_of(batch, view in TOKEN_VIEWS) for batch in second]


def check(store, view, pair, look_up):
    data = opened(store, view, pair)
    ranks = loaders(data, view, pair)
    epochs = [[rows_of(batch, view in TOKEN_VIEWS) for batch in loader] for loader in ranks]
    assert len({len(epoch) for epoch in epochs}) == 1

    rows = [row for epoch in epochs for batch in epoch for row in batch]
    assert all(tokens == look_up(source, number) for source, number, tokens, _ in rows)
    if not view.startswith("blend") and "steps" not in pair:
        numbers = sorted(number for _, number, _, is_padding in rows if not is_padding)
        everything = list(range(SAMPLES if view == "stream" else len(data)))
        assert numbers == (sorted(set(numbers)) if "drop_last" in pair else everything)
    assert rest_after_two_steps(ranks[-1], loaders(data, view, pair)[-1], view, pair) == epochs[-1][2:]


@pytest.mark.parametrize("view", VIEWS)
def test_each_pair_is_right_or_refused(store, view, subtests):
    look_up = stored_tokens(opened(store, view, set()), view)
    for pair in PAIRS:
        with subtests.test(" with ".join(sorted(pair))):
            if reason := refusal(view, pair):
                with pytest.raises(ValueError, match=reason):
                    check(store, view, pair, look_up)
            else:
                check(store, view, pair, look_up)


NESTINGS = {
    "Blend": lambda data: sl.Blend({"only": data}),
    "Dataset": lambda data: sl.Dataset([data, data]),
    "Windows": lambda data: sl.Windows(data, ROW),
    "Packed": lambda data: sl.Packed(data, ROW),
    "subset": lambda data: data.subset(range(9)),
}


def refusal_to_nest(view, nesting):
    if view == "stream":
        return "shardtool index"
    if view.startswith("blend"):
        return "its sources"
    if view in TOKEN_VIEWS and nesting in ("Windows", "Packed"):
        return "the dataset that they are made from"
    return None


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("nesting", NESTINGS)
def test_each_view_of_a_view_is_right_or_refused(store, view, nesting):
    inner = opened(store, view, set())
    if nesting == "subset" and view.startswith("blend"):
        assert not hasattr(inner, "subset")
        return
    if reason := refusal_to_nest(view, nesting):
        with pytest.raises((ValueError, TypeError), match=reason):
            NESTINGS[nesting](inner)
        return
    data = NESTINGS[nesting](inner)
    has_documents = view in TOKEN_VIEWS or nesting in ("Windows", "Packed")
    loader = load(data, BATCH, fields=fields_for(has_documents), shuffle=True)
    rows = [row for batch in loader for row in rows_of(batch, has_documents)]
    look_up = stored_tokens(data, nesting)
    assert rows and all(tokens == look_up(source, number) for source, number, tokens, _ in rows)
