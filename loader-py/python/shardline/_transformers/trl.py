"""What the mixin must know of TRL's trainers. TRL is imported only by those who use it."""

import sys
from typing import Any

from .._fields import Labels
from .._loader import Loader

# These settings say how TRL prepares a dataset. Each has what to do in its place with a Loader.
_PREPARING_SETTINGS = {
    "packing": "use sl.Packed",
    "padding_free": "use sl.causal_lm(flat=True)",
    "completion_only_loss": "pack the data with a mask",
    "precompute_ref_log_probs": "let the reference model run at each step",
    "assistant_only_loss": "pack the chats with --chat-column",
}


def is_trl(trainer: object, name: str = "") -> bool:
    """Returns whether this is one of TRL's trainers, and of the class with this name if that is given."""
    return any(it.__module__.startswith("trl.") and name in ("", it.__name__) for it in type(trainer).__mro__)


def stand_in() -> Any:
    """Returns a dataset that passes TRL's checks while a trainer is made. It is never read."""
    return sys.modules["datasets"].Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})


def has_mask(loader: Loader) -> bool:
    fields = (loader._fields or {}).values()
    return any(isinstance(it, Labels) and it._mask_in(loader.dataset._data) for it in fields)


def refuse_unused_settings(config: Any, loader: Loader) -> None:
    """Refuses settings by which TRL prepares a dataset, since they would silently do nothing to a Loader."""
    for name, advice in _PREPARING_SETTINGS.items():
        is_met = name.endswith("_only_loss") and has_mask(loader)
        if getattr(config, name, None) and not is_met:
            raise ValueError(
                f"a Loader makes its own batches, so {name}=True would do nothing; {advice} instead"
            )


def check_preferences(loader: Loader, ranks: int) -> None:
    """Refuses a Loader that does not suit `DPOTrainer`, which cannot leave a row of a batch out."""
    if not (loader._functions.collate_fn or loader._functions.batch_transform):
        raise ValueError(
            "give the Loader collate_fn=trl.trainer.dpo_trainer.DataCollatorForPreference(pad_token_id)"
        )
    if ranks > 1 and not (loader._settings["drop_last"] or loader._settings["steps"]):
        raise ValueError(
            "DPOTrainer would count the rows that only fill a batch; give the Loader drop_last=True"
        )
