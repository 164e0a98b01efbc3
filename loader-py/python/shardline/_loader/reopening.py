"""Opens a loader's data again after an append, in the same version on every rank."""

import dataclasses
import json
import time

from .. import _native
from .._agreement import Agreement
from .._errors import DataError
from .._rows import Derivation, Opening, Readable, at_version

# A shared file system may show a new manifest on one node this long after it does on another.
_PATIENCE_S = 90.0
_LOOK_EVERY_S = 0.5


def _opened_by_name(data: Readable, through_subsets: bool) -> list[Readable]:
    """Returns the datasets that it is made from."""
    recipe = data._recipe
    if isinstance(recipe, Opening):
        return [data]
    if recipe.method == "decode_subset" and not through_subsets:
        return []
    found = [it for parent in recipe.parents for it in _opened_by_name(parent, through_subsets)]
    return list({id(it): it for it in found}.values())


def source_names(data: Readable) -> str:
    """Returns a text that is the same on all ranks that open the same names."""
    openings = [it._recipe.opening for it in _opened_by_name(data, True)]
    return json.dumps([[it.split, *map(_native.without_signatures, it.sources)] for it in openings])


def check_same_version(data: Readable, agreement: Agreement) -> None:
    if not agreement or data._data.count is None:
        return
    digests = " ".join(it._data.digest for it in _opened_by_name(data, True))
    if agreement.differs(f"version of {source_names(data)}", digests):
        raise DataError(
            "another rank has found other samples under the same name, so the ranks would not divide one "
            "dataset; if it was being appended to while they opened it, start the job again"
        )


def reopened(data: Readable, agreement: Agreement) -> Readable:
    """Returns the data with the samples that the first rank to ask has found."""
    datasets = _opened_by_name(data, False)
    if not datasets:
        raise ValueError("a subset has fixed rows, so there is nothing to refresh; make a new Loader")
    found = [it._recipe.make() for it in datasets]
    question = f"refresh of {data._data.digest} in {source_names(data)}"
    digests = agreement.first_value(question, " ".join(it.digest for it in found)).split()
    newest = {
        id(dataset): _waited_for(dataset, own, digest)
        for dataset, own, digest in zip(datasets, found, digests, strict=True)
    }
    return _remade(data, newest)


def _waited_for(dataset: Readable, found: _native.Data, digest: str) -> _native.Data:
    deadline = time.monotonic() + _PATIENCE_S
    while (agreed := at_version(found, digest)) is None:
        if time.monotonic() > deadline:
            raise DataError(
                f"another rank has found samples in {source_names(dataset)} that this rank cannot see; all "
                "ranks must read one copy of the data"
            )
        time.sleep(_LOOK_EVERY_S)
        found = dataset._recipe.make()
    return agreed


def _remade(old: Readable, newest: dict[int, _native.Data]) -> Readable:
    recipe, data = old._recipe, newest.get(id(old))
    if isinstance(recipe, Derivation):
        parents = (
            recipe.parents
            if recipe.method == "decode_subset"
            else [_remade(it, newest) for it in recipe.parents]
        )
        if all(new is parent for new, parent in zip(parents, recipe.parents, strict=True)):
            return old
        recipe = dataclasses.replace(recipe, parents=parents)
        data = recipe.make()
        if (
            recipe.method == "join"
            and not vars(old)["_may_lack_layer"]
            and data.count_covered() != data.count
        ):
            raise ValueError(
                'the layer lacks the new samples; to read them without it, join it with missing="keep"'
            )
    if data is None or data.digest == old._data.digest:
        return old
    new = object.__new__(type(old))
    vars(new).update(vars(old))
    return new._begin(recipe, data)
