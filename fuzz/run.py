"""Runs each fuzz target: `run.py SECONDS [TARGET ...]`. Inputs, logs and faults stay in build/fuzz."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from helpers import ROOT, write_files
from seeds import seeds

HOME = ROOT / "build/fuzz"
PROGRAM = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release/fuzz"
LIMITS = ["-timeout=30", "-rss_limit_mb=6000", "-max_len=32768"]


def fuzz(target, seconds):
    """Says whether it found nothing."""
    command = [
        PROGRAM,
        HOME / target,
        f"-max_total_time={seconds}",
        f"-artifact_prefix={HOME}/{target}-",
        *LIMITS,
    ]
    log = HOME / f"{target}.log"
    with log.open("w") as file, tempfile.TemporaryDirectory() as scratch:
        # Threads and pools that last as long as the process are no leaks.
        settings = {"FUZZ_TARGET": target, "ASAN_OPTIONS": "detect_leaks=0", "TMPDIR": scratch}
        status = subprocess.run(command, env=os.environ | settings, stdout=file, stderr=file).returncode
    progress = re.findall(r"#(\d+)\s.* cov: (\d+)", log.read_text(errors="replace")) or [(0, 0)]
    runs, edges = progress[-1]
    print(f"{target}: {runs} runs, {edges} edges{f', FAILED: see {log}' if status else ''}", flush=True)
    return status == 0


if __name__ == "__main__":
    if not HOME.exists():
        with tempfile.TemporaryDirectory() as folder:
            for name, inputs in seeds(Path(folder)).items():
                write_files(HOME / name, {f"seed-{number}": it for number, it in enumerate(inputs)})
    targets = sys.argv[2:] or sorted(it.name for it in HOME.iterdir() if it.is_dir())
    passed = [fuzz(target, int(sys.argv[1])) for target in targets]
    sys.exit(not all(passed))
