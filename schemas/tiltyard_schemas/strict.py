"""What users send is read strictly: a field that would be ignored is refused."""

from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

_MOST_ITEMS = 10_000


@lru_cache(maxsize=256)
def _unknown_field(name: str, fields: tuple[str, ...]) -> str:
    close = get_close_matches(name.lower(), fields, n=1)
    hint = f"did you mean '{close[0]}'?" if close else f"the fields are {', '.join(fields)}"
    return f"unknown field {name!r}; {hint}"


class Strict(BaseModel):
    """This base model for user input refuses an unknown field, and suggests its likely spelling."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        protected_namespaces=(),
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_fields(cls, data: Any) -> Any:
        fields = cls.__pydantic_fields__
        for name, items in data.items() if isinstance(data, dict) else ():
            if name not in fields:
                raise ValueError(_unknown_field(str(name)[:80], tuple(fields)))
            # Else each of a million wrong items would get an error of its own first.
            if isinstance(items, (list, dict)) and len(items) > _MOST_ITEMS:
                raise ValueError(f"{name} is too long; no field takes over {_MOST_ITEMS} items")
        return data
