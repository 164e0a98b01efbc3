"""Shardline against what the machine itself can do."""

import functools
import os
import subprocess
from pathlib import Path

from common import ROOT, in_new_process, interleaved, packed, report, run_cases, sized, warm

EPOCHS = """
    import torch
    field = sl.Image(size=224, crop="random_resized", hflip=0.5) if extension is None else sl.Bytes(extension)
    loader = sl.Loader(source, batch, fields={"x": field, "y": sl.Int("cls")}, shuffle=True, threads=threads, steps=steps)
    start, samples = time.perf_counter(), 0
    while not samples or time.perf_counter() - start < seconds:
        samples += sum(len(it["y"]) for it in loader)
    result = samples / (time.perf_counter() - start)
"""


def speed(
    source: Path,
    batch: int,
    extension: str | None,
    threads: int | None = None,
    seconds: float = sized(2, 0),
    steps: int | None = None,
) -> float:
    return float(
        in_new_process(
            EPOCHS,
            source=source,
            batch=batch,
            extension=extension,
            threads=threads,
            seconds=seconds,
            steps=steps,
        )
    )


def bare_loop(data: Path, rounds: int) -> None:
    subprocess.run(["cargo", "build", "--quiet", "--release", "--example", "bare_loop"], cwd=ROOT, check=True)
    for name, batch, extension in [("photos", 64, "jpg"), ("small", 256, "bin")]:
        warm(source := packed(data, name))
        command = [ROOT / "target/release/examples/bare_loop", source, str(batch)]
        runs = {
            span: lambda it=[*command, span]: float(subprocess.check_output(it)) for span in ("0", "32768")
        }
        speeds = interleaved({**runs, "ours": lambda it=(source, batch, extension): speed(*it)}, rounds)
        ours, bare = speeds.pop("ours"), max(speeds.values())
        report(
            f"raw {name}: {ours:,.0f} samples/s, over a bare loop's {bare:,.0f}", ours / bare, "x", least=0.8
        )


WHOLE_IMAGES = """
    import torch, torchvision
    torch.set_num_threads(1)
    if is_ours:
        batches = iter(sl.Loader(source, 4, fields={"x": sl.Image()}, steps=1000))
        step = lambda: len(next(batches)["x"])
    else:
        data = sl.Dataset(source)
        files = iter([torch.frombuffer(bytearray(data[n]["jpg"]), dtype=torch.uint8) for n in range(96)])
        step = lambda: len([torchvision.io.decode_jpeg(next(files)) for _ in range(4)])
    for _ in range(8):
        step()
    start = time.process_time()
    images = sum(step() for _ in range(16))
    result = 1000 * (time.process_time() - start) / images
"""


def whole_images(data: Path, rounds: int) -> None:
    """The first batches are left out, since they touch fresh memory."""
    warm(source := packed(data, "photos12mp"))
    runs = {
        it: functools.partial(in_new_process, WHOLE_IMAGES, source=source, is_ours=it == "ours")
        for it in ("ours", "theirs")
    }
    ours, theirs = interleaved(runs, rounds).values()
    report(
        f"whole JPEGs of 12 megapixels: {ours:.1f} CPU ms, times faster than torchvision", theirs / ours, "x"
    )


def batch_wait(data: Path, rounds: int) -> None:
    code = """
        import numpy, torch
        fields = {"x": sl.Image(size=224, crop="random_resized") if decodes else sl.Bytes("jpg"), "y": sl.Int("cls")}
        batches, waits = iter(sl.Loader(source, 64, fields=fields, shuffle=True, steps=1000)), []
        batch, memory = next(batches), bytearray(512)
        time.sleep(0.5)
        for _ in range(300 if decodes else 900):
            start = time.perf_counter()
            batch = [torch.from_numpy(numpy.ndarray(64, "i8", memory)) for _ in range(3)] if bare else next(batches)
            waits.append(1000 * (time.perf_counter() - start))
            time.sleep(0.05 if decodes else 0.008)
        result = numpy.percentile(waits, [50, 99]).tolist()
    """
    warm(source := packed(data, "photos"))
    p50, p99 = in_new_process(code, source=source, decodes=False, bare=True)
    report(f"making three tensors after the same pause, with no batch: p50 {p50:.3f} ms, and p99", p99, "ms")
    for decodes in (False, True):
        p50, p99 = in_new_process(code, source=source, decodes=decodes, bare=False)
        report(
            f"{'decoded' if decodes else 'raw'} photos, the loader ahead: p50 {p50:.3f} ms, and p99",
            p99,
            "ms",
            most=0.2,
        )


def scaling(data: Path, rounds: int) -> None:
    """Doubles the threads, up to the machine's cores."""
    counts = [2**power for power in range(sized(len(os.sched_getaffinity(0)), 2).bit_length())]
    workloads = [("decoded", "photos", 64, None), ("raw", "photos", 64, "jpg"), ("raw", "small", 256, "bin")]
    for kind, name, batch, extension in sized(workloads, workloads[:1]):
        warm(source := packed(data, name))
        runs = {
            str(n): functools.partial(speed, source, batch, extension, n, steps=sized(200, 2)) for n in counts
        }
        speeds = interleaved(runs, rounds)
        for n in counts[1:]:
            report(
                f"{kind} {name} on {n} threads, over {speeds['1']:,.0f} samples/s on one",
                speeds[str(n)] / speeds["1"],
                "x",
                least=1.85 if (kind, n) == ("decoded", 2) else None,
            )


if __name__ == "__main__":
    run_cases(__doc__, bare_loop, whole_images, batch_wait, scaling)
