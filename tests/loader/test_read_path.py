"""Every kind of row and field is read by the one path, so all are planned, frugal and counted."""

import io
import shutil

import av
import numpy as np
import pytest

import shardline as sl
from helpers import encoded, load, picture, write_samples
from media import by_soundfile, voice
from token_models import documents, random_lengths, write_documents


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    with av.open(file := io.BytesIO(), "w", format="mov") as out:
        stream = out.add_stream("mpeg4", rate=10, width=128, height=96, bit_rate=10**7)
        for pixels in np.random.default_rng(0).integers(0, 256, (600, 96, 128, 3), np.uint8):
            out.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        out.mux(stream.encode(None))
    sound = by_soundfile(voice(120, 16000), 16000, "WAV")
    sample = {"mov": file.getvalue(), "wav": sound, "0.png": encoded(picture(20, 20))}
    return write_samples(tmp_path_factory.mktemp("recordings") / "s", [sample] * 4)


def read_a_part(sample):
    return {"part": sample["x"].read(100_000)}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("field", "transform"),
    [
        (sl.Video(frames=2, seconds=1), None),
        (sl.Audio("wav", seconds=1), None),
        (sl.File("mov"), read_a_part),
    ],
    ids=["Video", "Audio", "File"],
)
def test_reads_of_parts_of_members_count_as_storage(recordings, server, field, transform, workers):
    shutil.copytree(recordings, server.folder / "s")
    server.delay_s = 0.2
    loader = load(
        f"{server.url}/s", 1, fields={"x": field}, transform=transform, num_workers=workers, threads=1
    )
    assert len(list(loader)) == 4
    stats = loader.stats()
    assert stats.bottleneck == "storage" and stats.wait_on_s_storage > 0.6 * stats.wait_s
    assert 0.4 * server.sent(".tar") <= stats.bytes <= server.sent(".tar")


def test_decoding_a_video_counts_as_decoding(recordings):
    loader = load(recordings, 2, fields={"x": sl.Video(frames=100)}, threads=1)
    list(loader)
    assert loader.stats().bottleneck == "decode" and "transform" not in loader.stats().advice


def test_images_beside_a_video_do_not_fetch_all_of_it(recordings, server):
    shutil.copytree(recordings, server.folder / "s")
    fields = {"clip": sl.Video(frames=2, seconds=1), "pages": sl.Images("png", size=8)}
    np.testing.assert_equal(
        load(f"{server.url}/s", 4, fields=fields).peek(), load(recordings, 4, fields=fields).peek()
    )
    assert server.sent(".tar") < 0.15 * 4 * len(sl.Dataset(recordings)[0]["mov"])


def test_peek_and_preview_leave_pad_as_it_was(recordings, tmp_path):
    loader = load(recordings, 3, fields={"x": sl.Image("0.png")})
    next(batches := iter(loader))
    assert loader.peek()["__pad__"].tolist() == [False]
    loader.preview(tmp_path / "sheet.png")
    assert loader.pad.tolist() == [False] * 3
    assert len(next(batches)["x"]) == len(loader.pad)


def test_rows_of_tokens_have_columns_subsets_and_buckets(tmp_path):
    rows = sl.Packed(write_documents(tmp_path / "s", documents(random_lengths(0, 400, 9))), 32)
    lengths = [np.load(io.BytesIO(row["lengths.npy"])) for row in rows]
    assert rows.column("documents").tolist() == [len(it) for it in lengths]
    assert rows.column("length").tolist() == [it.sum() for it in lengths]
    several = rows.subset(rows.column("documents") > 1)
    assert list(several) == [row for row, it in zip(rows, lengths, strict=True) if len(it) > 1]
    loader = load(rows, 4, fields={"x": sl.Positions()}, buckets=sl.Buckets("documents"), shuffle=True)
    spreads = [np.ptp(rows.column("documents")[batch["__index__"][~batch["__pad__"]]]) for batch in loader]
    # One window holds all rows, so its batches are consecutive parts of the sorted column.
    assert sum(spreads) <= np.ptp(rows.column("documents"))
    assert not hasattr(rows, "join") and not hasattr(sl.Blend({"a": rows}), "column")


@pytest.mark.parametrize("budget", [None, 4000])
def test_buckets_need_few_more_requests_than_a_plain_shuffle(server, budget):
    lengths = np.minimum(random_lengths(0, 150_000, 100), 4000)
    write_samples(server.folder / "s", ({"tokens.npy": np.zeros(it, "u2")} for it in lengths))

    def requests(buckets):
        before, fields = len(server.requests), {"x": sl.Array("tokens.npy", pad=0)}
        with load(
            f"{server.url}/s", 32, fields=fields, buckets=buckets, shuffle=True, rank=0, world_size=8
        ) as loader:
            list(loader)
        return len({it.headers["Range"] for it in server.requests[before:] if it.path.endswith(".tar")})

    assert requests(sl.Buckets("length", budget=budget)) <= 2 * requests(None)


@pytest.mark.parametrize("kind", [sl.Windows, sl.Packed])
def test_an_epoch_of_token_rows_fetches_each_byte_about_once(server, kind):
    lengths = np.full(500, 1000, np.uint32)
    write_samples(server.folder / "s", [{"tokens.npy": np.ones(500_000, "u2"), "lengths.npy": lengths}] * 200)
    with load(kind(f"{server.url}/s", 2048), 16, shuffle=True) as loader:
        for _ in loader:
            pass
        assert server.sent(".tar", retries=loader.stats().remote_retries) < 1.1 * 2 * loader.dataset.tokens
