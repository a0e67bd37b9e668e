"""What the sections of a config are made of.

Each key is documented by the docstring under it. `make generated` copies those into docs/configuration.md, so their
links are relative to that page.
"""

from collections.abc import Iterator
from typing import Annotated

import msgspec
from msgspec import Meta

Count = Annotated[int, Meta(ge=1)]
CountOrZero = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
NonNegative = Annotated[float, Meta(ge=0, le=1e12)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Share = Annotated[float, Meta(gt=0, le=1)]


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


def keys_of(section: type[Section], prefix: str = "") -> Iterator[tuple[str, msgspec.structs.FieldInfo]]:
    """Every dotted key under this section, in the order of declaration."""
    for field in msgspec.structs.fields(section):
        if isinstance(field.default, Section):
            yield from keys_of(type(field.default), f"{prefix}{field.encode_name}.")
        else:
            yield prefix + field.encode_name, field
