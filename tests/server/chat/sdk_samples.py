"""Values of the SDKs' request types, made from the types, so that a newer SDK brings its own."""

import collections.abc
from types import NoneType, UnionType
from typing import Annotated, Literal, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

BLOB = "data:;base64,QkxPQg"  # in every field that holds no text
_BLOB_KEYS = {"image_url", "audio_url", "file_data", "fingerprint"}
_PLAIN = {str: "word", int: 1, float: 1.5, bool: True}


def samples(kind, *, is_full, key=""):
    """A list in which each option of each union occurs. Unless `is_full`, only required keys."""
    origin, args = get_origin(kind), get_args(kind)
    if is_typeddict(kind):
        return _objects(kind, is_full)
    if origin in (Required, Annotated):
        return samples(args[0], is_full=is_full, key=key)
    if origin in (Union, UnionType):
        # The SDKs also take their reply models, which have the same keys.
        options = [it for it in args if it is not NoneType and not hasattr(it, "model_fields")]
        return [it for option in options for it in samples(option, is_full=is_full, key=key)]
    if origin is Literal:
        return list(args if key in ("type", "role", "execution") else args[:1])
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return [[it] for it in samples(args[0], is_full=is_full)]
    if origin is dict or kind is object:
        return [{}]
    return [BLOB if key in _BLOB_KEYS else _PLAIN[kind]] if kind in _PLAIN else []


def _objects(kind, is_full):
    options = {
        key: samples(hint, is_full=is_full, key=key) or [None]
        for key, hint in get_type_hints(kind, include_extras=True).items()
        if is_full or get_origin(hint) is Required or key == "type"
    }
    count = max(map(len, options.values()), default=1)
    return [{key: it[i % len(it)] for key, it in options.items()} for i in range(count)]


def all_samples(*kinds):
    found = (it for kind in kinds for full in (False, True) for it in samples(kind, is_full=full))
    return list({repr(it): it for it in found}.values())
