"""Small, sound inputs for each fuzz target to begin from."""

import base64
import gzip
import io
import json
import struct
import subprocess
import tarfile
import zipfile

import numpy as np
import PIL.PngImagePlugin

import media
import shardline as sl
from corpus import write_megatron
from helpers import ROOT, encoded, load, picture, write_tar
from robots import write_lerobot

SEPARATOR = b"\n--next--\n"
GOLDEN = ROOT / "tests/golden"
MASKS = [[[1, 2, 4, 2, 4, 6]], {"size": [5, 6], "counts": [5, 6, 19]}, {"size": [5, 6], "counts": "56c0"}]
NOTES = {
    "a": [1, 2.5],
    "b": "é\n",
    "c": [{"bbox": [1, 2, 3, 4], "points": [1, 2, 2], "mask": it} for it in MASKS],
}


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def jpegs():
    kinds = [{"subsampling": it} for it in range(3)]
    kinds += [{"optimize": True, "quality": 98}, {"restart_marker_blocks": 2}, {"progressive": True}]
    kinds += [{"progressive": True, "restart_marker_blocks": 2, "subsampling": 0, "quality": 98}]
    colour = [encoded(picture(70, 45), "JPEG", **it) for it in kinds]
    others = [encoded(picture(40, 33).convert(mode), "JPEG") for mode in ("L", "CMYK")]
    return colour + others + [it.read_bytes() for it in (ROOT / "tests/data").glob("*.jpg")]


def images():
    modes = {"PNG": "1 P LA RGB I;16", "GIF": "P", "BMP": "P RGB", "TIFF": "1 P RGB CMYK I;16"}
    plain = [encoded(picture(9, 7).convert(mode), it) for it in modes for mode in modes[it].split()]
    kinds = [{}, {"lossless": True}, {"save_all": True, "append_images": [picture(20, 18, 1)]}]
    plain += [
        encoded(picture(20, 18).convert(mode), "WEBP", **it) for it in kinds for mode in ("RGB", "RGBA")
    ]
    texts, xmp = PIL.PngImagePlugin.PngInfo(), b'tiff:Orientation="6"'
    texts.add_text("Raw profile type exif", "\nexif\n10\n4d4d002a000000080000\n", zip=True)
    texts.add_itxt("XML:com.adobe.xmp", xmp)
    plain += [encoded(picture(9, 7), "PNG", pnginfo=texts), encoded(picture(9, 7), "WEBP", xmp=xmp)]
    return plain + [encoded(picture(16, 16), "TIFF", compression=it) for it in ("jpeg", "tiff_lzw")]


def sounds():
    voice = media.voice(0.05, 16_000, 2)
    kinds = [("WAV", "PCM_16"), ("WAV", "IMA_ADPCM"), ("AIFF", None), ("FLAC", None), ("OGG", "OPUS")]
    kinds += [("OGG", "VORBIS"), ("MP3", None)]
    boxed = [("mp4", "aac"), ("mp4", "alac"), ("adts", "aac"), ("webm", "libopus")]
    return [
        *(media.by_soundfile(voice, 16_000, *it) for it in kinds),
        *(media.by_av(voice, 16_000, *it) for it in boxed),
        media.film([0, 0.1]),
    ]


def archives(scratch):
    members = {"a.txt": b"a", "é/" * 60 + "b.json": b'{"a": 1}', "c.npy": npy(np.arange(3))}
    kinds = (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT)
    tars = [write_tar(scratch / "a.tar", members, format=it).read_bytes() for it in kinds]
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a/b.txt", "b")
    return tars, [gzip.compress(tars[0]), file.getvalue()]


def states(scratch):
    """For the dataset of `stored.rs`."""
    with sl.Writer(scratch / "fifty") as writer:
        for number in range(50):
            writer.write({"__key__": number, "txt": "a"})
    data, buckets = sl.Dataset(scratch / "fifty"), sl.Buckets("bytes", budget=3, window=8)
    for rows, options in [(data, {}), (data, {"buckets": buckets}), (sl.Blend({"a": data}), {})]:
        loader = load(rows, 4, shuffle=True, **options)
        loader.seek(2)
        yield json.dumps(loader.state_dict()).encode()


def records(scratch):
    """As the formats' own libraries write them."""
    subprocess.run(
        [ROOT / "build/writers/bin/python", ROOT / "tests/support/write_formats.py", scratch],
        check=True,
        capture_output=True,
    )
    examples = (scratch / "tfrecord/a.tfrecord").read_bytes()
    (length,) = struct.unpack_from("<Q", examples)
    index = json.loads((scratch / "mds/index.json").read_text())
    index = json.dumps({**index, "shards": index["shards"][:1]}).encode()
    return {
        "parquet": [it.read_bytes() for it in scratch.glob("parquet/data/*")],
        "tfrecord": [examples, examples[12:][:length]],
        "mds": [index + SEPARATOR + (scratch / "mds/shard.00000.mds").read_bytes()],
    }


def tables():
    coco = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "annotations": [{"image_id": 1, "category_id": 2}],
        "categories": [{"id": 2, "name": "cat"}],
    }
    texts = [
        'file,label,caption\r\na.jpg,cat,"A ""cat"", asleep"\r\nd/1.jpg,dog,\r\n',
        "title\n\nid;score\na;1,5\nb c;2\n",
        'a|"No," said she|x\n1\tone two\n',
        "# list\nb c.jpg 3\na.jpg 4 5\n",
        '{"file": "a.jpg", "label": [1, NaN]}\n',
        json.dumps(coco),
    ]
    return [*(it.encode() for it in texts), texts[0].encode("utf-16")]


def manifests():
    recording = {"id": "a", "sources": [{"type": "file", "channels": [0, 1], "source": "a.wav"}]}
    place = {"id": "x", "start": 1, "duration": 2, "channel": 1}
    return [
        b'{"audio_filepath": "a.wav", "offset": 1.5, "duration": 2, "text": "a", "channel_selector": 0}',
        b"file,start,end,text\na,0:01.5,2,b\n",
        json.dumps({**place, "recording": recording, "supervisions": [place]}).encode(),
        b"u a 0.5 -1 0" + SEPARATOR + b"a flac -c -d -s a.wav |",
    ]


def chats():
    image = "data:image/png;base64," + base64.b64encode(encoded(picture(4, 4))).decode()
    call = {"type": "function", "function": {"name": "f", "arguments": '{"x": 1e-7}'}}
    forms = [
        [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "a"}]}],
        [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls": [call]}],
        [
            {"from": "human", "value": "a"},
            {"from": "function_call", "value": '{"name": "f", "arguments": {}}'},
        ],
    ]
    config = b'{"model_type": "llava", "image_token_index": 2}'
    answer = {"role": "assistant", "content": "a", "weight": 1}
    return [
        json.dumps({"messages": [*it, answer], "tools": []}).encode() + SEPARATOR + config for it in forms
    ]


def robot(scratch):
    write_lerobot(scratch, [2, 1], as_images=True, size=(16, 16))
    files = ["meta/info.json", "meta/tasks.parquet", "meta/episodes/*/*", "data/*/*"]
    return [SEPARATOR.join(next(scratch.glob(it)).read_bytes() for it in files)]


def seeds(scratch):
    tars, other_archives = archives(scratch)
    megatron = write_megatron(scratch / "m", [[[1, 2], [3]], [[4]]])
    tokens = np.array([5, 0, 6, 7, 0], "<u2")
    wids = {
        "__kind__": "wids-shard-index-v1",
        "wids_version": 1,
        "shardlist": [{"url": "a.tar", "nsamples": 1}],
    }
    names = [
        "s3://bucket/a-{00..11}-{x,y}.tar?versionId=1",
        "abfss://box@account.dfs.core.windows.net/a?sig=b",
        "https://user:key@127.0.0.1:1/a%20b",
        "hf://datasets/owner/name@refs/pr/1/a",
        "AccountName=a;AccountKey=Yg==;BlobEndpoint=http://127.0.0.1:1/a",
        '"resolvers";r=0;t=2',
        "Mon, 01 Jan 2024 00:00:00 GMT",
        "step-7.run-1-f8d02dc834386676.save-0",
    ]
    return {
        "jpeg": jpegs(),
        "image": images(),
        "audio": sounds(),
        "npy": [
            npy(np.arange(12, dtype=it).reshape(shape).T) for it in ("<f2", ">i8") for shape in ((4, 3), 12)
        ],
        "json": [json.dumps(NOTES).encode(), b"\xef\xbb\xbf-1.5e3\n", b"[NaN, -Infinity]"],
        "tar": tars,
        "index": [bytes([piece]) + bytes(300) for piece in range(5)],
        "columns": [bytes(1500)],
        "seek-table": [b"\0" + struct.pack("<4d", 10, 1, 0, 0) + b"\1\0\1\7", bytes(5) + b"\7\3\0abcd" * 4],
        "segments": manifests(),
        "chats": chats(),
        "lerobot": robot(scratch / "robot"),
        "in-place": [bytes(300)],
        "manifest": [(GOLDEN / "index-2/layer/shardline.json").read_bytes(), json.dumps(wids).encode()],
        "subset": [(GOLDEN / "index-2/kept.subset").read_bytes()[:-4]],
        "state": list(states(scratch)),
        "tokens": [npy(tokens) + SEPARATOR + npy(np.array([2, 3], "<u4"))],
        "table": tables(),
        "jsonl": [json.dumps({**NOTES, "ids": [1, 2], "mask": [0, 1], "label": "x"}).encode() + b"\n"],
        "megatron": [SEPARATOR.join(megatron.with_suffix(it).read_bytes() for it in (".idx", ".bin"))],
        "flat": [tokens.tobytes(), npy(tokens), struct.pack("<3i1012x", 20240520, 1, 5) + tokens.tobytes()],
        "archive": tars + other_archives,
        "names": [it.encode() for it in names],
        **records(scratch),
    }
