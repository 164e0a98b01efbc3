"""Prepares a loader's fields, and refuses those that would give wrong values for its data."""

from collections.abc import Mapping

from .._blend import Blend
from .._dataset import Dataset
from .._fields import Array, Audio, Field, Labels, Video
from .._fields.field import Batching
from .._stages.transform import Functions

_LABEL_MEMBERS = {"cls", "cls.npy", "row.cls", "row.cls.npy"}


def prepared_fields(fields: Mapping[str, Field] | None, batching: Batching) -> dict[str, Field] | None:
    """Returns the fields as this loader uses them, with their companions, in the order of decoding."""
    if fields is None:
        return None
    if not isinstance(fields, Mapping):
        raise TypeError(f'fields must be a dict such as {{"label": sl.Int("cls")}}, not {fields!r}')
    for name, field in fields.items():
        if not isinstance(name, str) or not isinstance(field, Field):
            raise TypeError(
                f'each field needs a name and a value such as sl.Int("cls"), not {name!r}: {field!r}'
            )
        if name.startswith("__") and name.endswith("__"):
            raise ValueError(f"names like {name!r} are reserved; give the field another")
        if isinstance(field, Video) and f"{name}_times" in fields:
            raise ValueError(f"'{name}_times' holds the times of {name!r}; rename that field")
    prepared: dict[str, Field] = {}
    for name, field in sorted(fields.items(), key=lambda item: item[1]._follows_an_image):
        companions = field._companions(name)
        if taken := companions.keys() & fields.keys():
            raise ValueError(f"{taken.pop()!r} comes with the field {name!r}; rename your field of that name")
        prepared |= {name: field._for_loader(batching), **companions}
    _refuse_sound_out_of_step(prepared)
    return prepared


def _refuse_sound_out_of_step(fields: Mapping[str, Field]) -> None:
    clips = {name: it for name, it in fields.items() if isinstance(it, Video) and it._seconds}
    for name, field in fields.items():
        if not isinstance(field, Audio) or not field._options["seconds"]:
            continue
        for clip, video in clips.items():
            if field._crop == "random" or (field._crop is None and video._crop_time != "start"):
                raise ValueError(
                    f"the field {name!r} would be cropped at another time than {clip!r}; give it "
                    f'like={clip!r} for the sound of that clip, or choose crop="start" or "independent"'
                )


def check_fields_suit(fields: Mapping[str, Field], dataset: Dataset, functions: Functions) -> None:
    has_token_rows = dataset._data.token_row is not None
    for name, field in fields.items():
        if field._takes_token_rows and not has_token_rows:
            raise TypeError(
                f"the field {name!r} needs rows of tokens; give the Loader sl.Packed(data, length) or "
                'sl.Windows(data, length), or for a document in each row use sl.Array("tokens.npy", pad=0)'
            )
        if has_token_rows and not field._takes_token_rows:
            raise TypeError(
                f"the field {name!r} reads whole samples, and these rows are made of several; use sl.Tokens, "
                "Positions, Labels, Boundaries or causal_lm"
            )
        if isinstance(field, Array) and "tokens.npy" in field._extensions and _has_bundles(dataset, fields):
            raise ValueError(
                f"these samples hold several documents each, which the field {name!r} would give as one; use "
                'sl.Packed, or pack them with --separate, or divide them yourself by sl.Array("lengths.npy")'
            )
        if field._spans_the_batch() and functions.take_samples:
            raise ValueError(
                f"the field {name!r} spans the batch, so a transform or collate_fn cannot have it row by "
                "row; use batch_transform"
            )
        if isinstance(field, Labels):
            field._check_mask(dataset._data)


def refuse_conflicting_classes(fields: Mapping[str, Field] | None, dataset: Dataset) -> None:
    """Refuses to read labels whose numbers mean different classes in different sources."""
    reads_labels = fields is None or any(_LABEL_MEMBERS & set(it._extensions) for it in fields.values())
    sources = (
        dataset.sources.values() if isinstance(dataset, Blend) and dataset._has_own_classes else [dataset]
    )
    conflict = next(filter(None, (source._data.class_conflict for source in sources)), None)
    if conflict and reads_labels:
        raise ValueError(
            f"the sources number their classes differently: {conflict}; pack them with --classes-from, or "
            "if you tell them apart by __source__, use Blend(..., own_classes=True)"
        )


def _has_bundles(dataset: Dataset, fields: Mapping[str, Field]) -> bool:
    """Whether samples have the lengths of their documents, and no field reads those."""
    if isinstance(dataset, Blend):
        return any(_has_bundles(source, fields) for source in dataset.sources.values())
    are_read = any("lengths.npy" in field._extensions for field in fields.values())
    return not are_read and dataset._data.samples is not None and "lengths.npy.length" in dataset.columns
