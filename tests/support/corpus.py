"""Small corpora and tokenizers, and naive readers of what `pack` makes of them."""

import io
import json
import random
import struct
import tarfile

import numpy as np
import tokenizers

END = "<|endoftext|>"
WORDS = ["the", "a", "shard", "token", "naïve", "数据", "🙂", "line\n", '"quoted"', "\u2028", "7", "reads"]


def texts(count, seed=0, longest=40):
    """No two are alike."""
    rng = random.Random(seed)
    return [f"{n} " + " ".join(rng.choices(WORDS, k=rng.randint(1, longest))) for n in range(count)]


def lines(rows):
    rows = [{"text": row} if isinstance(row, str) else row for row in rows]
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def train_tokenizer(special=(END,), size=300):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(special),
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts(200), trainer)
    return tokenizer


def saved(tokenizer, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(path))
    return path


def manifest(folder):
    return json.loads((folder / "shardline.json").read_text())


def samples(folder):
    """Each sample's key and members, read with tarfile and numpy."""
    found = {}
    for shard in manifest(folder)["shards"]:
        with tarfile.open(folder / shard["name"]) as tar:
            for member in tar:
                key, extension = member.name.split(".", 1)
                data = tar.extractfile(member).read()
                assert extension not in found.setdefault(key, {})
                found[key][extension] = np.load(io.BytesIO(data)) if extension.endswith("npy") else data
    return found


def documents(folder, member="tokens.npy"):
    found = []
    for sample in samples(folder).values():
        lengths = sample.get("lengths.npy", [len(sample[member])])
        assert sum(lengths) == len(sample[member])
        found += [part.tolist() for part in np.split(sample[member], np.cumsum(lengths, dtype=int)[:-1])]
    return found


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_megatron(prefix, documents, dtype="uint16"):
    """Each document is a list of sequences."""
    sequences = [np.array(it, dtype) for document in documents for it in document]
    code = {"uint8": 1, "int32": 4, "int64": 5, "float32": 7, "uint16": 8}[dtype]
    parts = [
        b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(documents) + 1),
        np.array([len(it) for it in sequences], "<i4").tobytes(),
        np.cumsum([0] + [it.nbytes for it in sequences], dtype="<i8")[:-1].tobytes(),
        np.cumsum([0] + [len(it) for it in documents], dtype="<i8").tobytes(),
    ]
    prefix.parent.mkdir(parents=True, exist_ok=True)
    prefix.with_suffix(".idx").write_bytes(b"".join(parts))
    prefix.with_suffix(".bin").write_bytes(b"".join(it.tobytes() for it in sequences))
    return prefix
