"""For several exports in one notebook. Triton will not launch a kernel again if a class that it names has changed."""

from typing import Any


def kept_across_pastes(new: Any) -> Any:
    """An earlier NamedTuple with this one's name, fields and defaults, if there is one. It gets this one's methods."""
    key = new.__name__, new._fields, repr(new._field_defaults)
    kept = globals().setdefault("_PASTED_CLASSES", {}).setdefault(key, new)
    for name in [name for name in vars(new) if not name.startswith("_")]:
        setattr(kept, name, vars(new)[name])
    return kept
