"""Checks the loader's plain arguments, and converts them to the core's options."""

from collections.abc import Mapping
from typing import Any

from .. import _checks as checks
from .. import _native


def checked_max_skipped(max_skipped: float) -> float:
    share = checks.real("max_skipped", max_skipped)
    if not 0 <= share <= 1:
        raise ValueError(f"max_skipped is a share of the samples, from 0 to 1, not {max_skipped!r}")
    return share


def core_options(arguments: Mapping[str, Any], *, unstacked: bool) -> "_native.Options":
    """Returns the options that do not depend on the rank. `unstacked` asks for batches as single samples."""
    shuffle, memory = checks.choice("shuffle", arguments["shuffle"], False, True, "full"), arguments["memory"]
    options: _native.Options = {
        "batch_size": checks.integer("batch_size", arguments["batch_size"], 1),
        "global_batch_size": checks.optional_integer("global_batch_size", arguments["global_batch_size"], 1),
        "shuffle": {False: "off", True: "strands", "full": "full"}[shuffle],
        "seed": checks.integer("seed", arguments["seed"], -(2**63), 2**64 - 1) % 2**64,
        "drop_last": checks.flag("drop_last", arguments["drop_last"]),
        "steps": checks.optional_integer("steps", arguments["steps"], 1),
        "threads": checks.optional_integer("threads", arguments["threads"], 1),
        "memory": None if memory is None else checks.size("memory", memory),
        "skip": checks.choice("on_error", arguments["on_error"], "raise", "skip") == "skip",
        "unstacked": unstacked,
    }
    if arguments["order"] is not None:
        options["shuffle"] = "listed"
    return options
