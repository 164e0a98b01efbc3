"""`pack --segments`, with manifests as NeMo, Kaldi and Lhotse document them."""

import gzip
import json

import numpy as np
import pytest

import shardline as sl
from helpers import load, tool, write_files
from media import by_soundfile

RAMP = np.arange(8000, dtype="i2")[:, None]
AUDIO = {
    "audio/talk.1.wav": by_soundfile(RAMP, 1000, "WAV"),
    "audio/call.flac": by_soundfile(np.hstack([RAMP, -RAMP]), 1000, "FLAC"),
    "audio/unused.wav": by_soundfile(RAMP, 1000, "WAV"),
}
# Each is its text, its first sample and its length. The call is read from its second channel.
EXPECTED = [("Grüße, 1", 500, 1200), ("a call", -2000, 3000), ("later", 4000, 2500)]
SEGMENTS = [
    ("talk.1.wav", 4.0, 2.5, "later"),
    ("talk.1.wav", 0.5, 1.2, "Grüße, 1"),
    ("call.flac", 2.0, 3.0, "a call"),
]


def lines(rows):
    return "".join(json.dumps(it) + "\n" for it in rows)


def recording(name):
    source = {
        "type": "file",
        "channels": [0, 1] if "call" in name else [0],
        "source": f"/corpus/audio/{name}",
    }
    return {"id": f"rec-{name[0]}", "sources": [source], "sampling_rate": 1000, "duration": 8.0}


def supervision(name, start, seconds, text, shift=0.0):
    place = {"recording_id": f"rec-{name[0]}", "start": start - shift, "duration": seconds}
    return {"id": text, **place, "channel": int("call" in name), "text": text, "custom": {"snr": 3}}


def cut(name, start, seconds):
    own = [supervision(*it, shift=start) for it in SEGMENTS if it[0] == name]
    place = {"start": start, "duration": seconds, "channel": int("call" in name)}
    return {
        "id": f"{name}{start}",
        **place,
        "supervisions": own,
        "recording": recording(name),
        "type": "MonoCut",
    }


NEMO = [
    {"audio_filepath": f"/corpus/audio/{name}", "offset": start, "duration": seconds, "text": text}
    | ({"channel_selector": 1} if "call" in name else {})
    for name, start, seconds, text in SEGMENTS
]
KALDI = {
    "wav.scp": "t /corpus/audio/talk.1.wav\nc flac -c -d -s /corpus/audio/call.flac |\n",
    "segments": "u1 t 4.0 6.5\r\nu2\tt 0.5 1.7\r\n\r\nu3 c 2 5 1\r\n",
    "text": "\ufeffu2 Grüße, 1\nu1 later\nu3  a call\n",
    "utt2spk": "u1 s\nu2 s\nu3 r\n",
}
MANIFESTS = {
    "nemo": {"m.json": lines(NEMO)},
    "kaldi": {f"m/{name}": text for name, text in KALDI.items()},
    "cuts": {
        "m.jsonl.gz": gzip.compress(
            lines([cut("talk.1.wav", 0, 5), cut("talk.1.wav", 5, 3), cut("call.flac", 1, 6)]).encode()
        )
    },
    "cuts of two channels": {
        "m.jsonl": lines([cut("talk.1.wav", 0, 8), {**cut("call.flac", 0, 8), "channel": [0, 1]}])
    },
    "exported by Lhotse": {
        **{f"m/{name}": text for name, text in KALDI.items()},
        "m/wav.scp": "t talk.1.wav\n"
        "c ffmpeg -threads 1 -i call.flac -ar 1000 -map_channel 0.0.1  -f wav -threads 1 pipe:1 |\n",
        "m/segments": "u1 t 4.0 6.5\nu2 t 0.5 1.7\nu3 c 2 5\n",
    },
    "supervisions": {
        "m_supervisions.jsonl": lines(supervision(*it) for it in SEGMENTS),
        "m_recordings.jsonl": lines(map(recording, ["talk.1.wav", "call.flac"])),
    },
    "table": {
        "m.csv": 'Clip;Start (s);End time;Sentence;channel_selector\ntalk.1;4;0:06.5;later;\ntalk.1;0,5;1.7;"Grüße, 1";\n'
        "call;2;5;a call;1\n"
    },
}


def pack(tmp_path, files, *flags, **options):
    write_files(tmp_path / "in", AUDIO)
    manifest = write_files(tmp_path, files) / next(iter(files)).split("/")[0]
    return tool("pack", tmp_path / "in", tmp_path / "out", "--segments", manifest, *flags, **options)


def rows(folder):
    clips = sl.Clips(folder)
    (batch,) = load(
        clips, len(clips), fields={"x": sl.Audio(dtype="int16"), "text": sl.Text("txt", default="")}
    )
    return sorted(zip(batch["text"], batch["x"][:, 0].tolist(), batch["x_length"].tolist(), strict=True))


@pytest.mark.parametrize("kind", MANIFESTS)
def test_every_kind_of_manifest_gives_the_same_segments(kind, tmp_path):
    done = pack(tmp_path, MANIFESTS[kind])
    assert rows(tmp_path / "out") == EXPECTED
    assert "segments: 3, of which 3 have a text" in done.stdout + done.stderr and "unused.wav" in done.stderr
    tool("pack", tmp_path / "out", tmp_path / "again")
    assert rows(tmp_path / "again") == EXPECTED


def test_whole_recordings_of_kaldi_and_events_with_an_onset(tmp_path):
    pack(tmp_path, {"m/wav.scp": "t talk.1.wav", "m/text": "t all"})
    assert rows(tmp_path / "out") == [("all", 0, 8000)]
    pack(tmp_path, {"e.tsv": "filename\tonset\toffset\tevent\ntalk.1.wav\t1.5\t2\tdog\n"}, "--overwrite")
    assert rows(tmp_path / "out") == [("", 1500, 500)] and sl.Clips(tmp_path / "out").column("event") == [
        "dog"
    ]


RAMP_WAV = AUDIO["audio/unused.wav"]
CUT = cut("call.flac", 0, 8)
MISTAKES = [
    (
        {"m.json": lines([*NEMO, {**NEMO[0], "audio_filepath": "gone.wav"}])},
        "line 4: ",
        "no recording gone.wav",
    ),
    ({"m.json": lines([{**NEMO[0], "duration": -1}])}, "line 1: ", "correct its times"),
    (
        {"m.json": lines([NEMO[0], {**NEMO[0], "audio_filepath": "/b/audio/talk.1.wav"}])},
        "line 2: ",
        "both mean",
    ),
    ({"m.csv": "file,start_ms,duration\ncall.flac,100,1\n"}, "m.csv", "times are not clear"),
    ({"m.csv": "file,seg_start,seg_end,duration\ncall.flac,4,6,2\n"}, "m.csv", "times are not clear"),
    ({"m.csv": "file,start,length\ncall.flac,4,2\n"}, "m.csv", "times are not clear"),
    ({"m.csv": "file,from,duration\ncall.flac,4,2\ncall.flac,6,1\n"}, "m.csv", "times are not clear"),
    ({"m.csv": "file,start,duration\ncall.flac,4,\n"}, "line 2: ", "where the segment ends"),
    ({"m.csv": "file,start,end,channel\ncall.flac,1,2,A\ncall.flac,2,3,B\n"}, "m.csv", "channel_selector"),
    (
        {"m.csv": "file,start,end\ncall.flac,1,2\n", "in/audio/call.wav": RAMP_WAV},
        "line 2: ",
        "sound of either",
    ),
    ({"m.csv": "file,start,end\ncall.flac,,1\n"}, "line 2: ", "where the segment begins"),
    ({"m.csv": "file,start,end\ncall.flac,soon,1\n"}, "line 2: ", "is not a time"),
    ({"m/wav.scp": "t sox talk.1.wav -t wav - speed 0.9 |"}, "line 1: ", "commands are not run"),
    ({"m/wav.scp": "t talk.1.wav", "m/segments": "u x 0 1"}, "line 1: ", "no recording"),
    (
        {"m.jsonl": lines([{**CUT, "recording": {**CUT["recording"], "transforms": [{"name": "Speed"}]}}])},
        "line 1",
        "speed=",
    ),
    ({"m.jsonl": lines([{"id": "x", "tracks": [], "type": "MixedCut"}])}, "line 1", "mixed or padded"),
]


@pytest.mark.parametrize(("files", "place", "cause"), MISTAKES)
def test_a_manifest_that_would_give_wrong_segments_is_refused(files, place, cause, tmp_path):
    done = pack(tmp_path, files, status=None)
    assert done.returncode and place in done.stderr and cause in done.stderr
    assert not (tmp_path / "out").exists()


def test_verify_finds_times_that_are_not_in_seconds(tmp_path):
    pack(tmp_path, {"m.csv": 'file,start,end\ncall.flac,1500,4000\ntalk.1.wav,"00:00:01,500",2\n'})
    done = tool("verify", tmp_path / "out", "--decode", status=None)
    assert done.returncode and "must be in seconds" in done.stdout and "talk" not in done.stdout


def test_bad_rows_can_be_skipped(tmp_path):
    pack(tmp_path, MISTAKES[0][0], "--skip-bad")
    assert rows(tmp_path / "out") == EXPECTED
