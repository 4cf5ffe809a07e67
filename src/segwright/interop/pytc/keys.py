"""Stores a PyTC configuration's keys, and tracks which of them were honoured."""

from collections.abc import Collection, Mapping
from typing import Any

import yaml
from pydantic import ConfigDict, TypeAdapter, ValidationError

from segwright.errors import InputError
from segwright.logs import log

SECTIONS = ("SYSTEM", "MODEL", "DATASET", "AUGMENTOR", "SOLVER", "MONITOR", "INFERENCE")
_LENIENT = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


class Keys:
    """PyTC's keys and their values. An absent key is left to the planner, not to PyTC's default."""

    def __init__(self) -> None:
        self._values: dict[str, tuple[Any, str]] = {}
        self._taken: set[str] = set()
        self._declined: dict[str, str] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._values and self._values[key][0] is not None

    def extract(self, tree: Mapping[Any, Any], where: str) -> dict[Any, Any]:
        """Take PyTC's keys out of nested settings, and return the rest. `where` names their source in messages."""
        others = {}
        for name, value in tree.items():
            key = str(name).strip().upper()
            if key.partition(".")[0] not in SECTIONS:
                others[name] = value
            elif isinstance(value, Mapping):
                self.extract({f"{key}.{str(inner).strip()}": part for inner, part in value.items()}, where)
            else:
                self._values[key] = _parse_literal(value), where
        return others

    def take(self, key: str, kind: Any, default: Any = None) -> Any:
        """Return a key's value, validated as that type, and count the key as honoured."""
        if key not in self:
            return default
        self._taken.add(key)
        try:
            return TypeAdapter(kind, config=_LENIENT).validate_python(self._values[key][0])
        except ValidationError as error:
            raise self.error(key, f"cannot be {self._values[key][0]!r:.60}: {error.errors()[0]['msg']}.") from error

    def choose(self, key: str, options: Mapping[Any, Any]) -> Any:
        """Return the option that a key's value names. Return None if it is absent, or decline it if it is unknown."""
        value = self.take(key, str | bool)
        table = {str(name).lower(): meaning for name, meaning in options.items()}
        if value is not None and str(value).lower() not in table:
            self.decline(key, f"{value} is not available, only {', '.join(map(str, options))}")
        return table.get(str(value).lower())

    def accept(self, *keys: str) -> None:
        """Mark keys as honoured that need no translation."""
        self._taken.update(keys)

    def decline(self, key: str, reason: str) -> None:
        """Note why a key is not honoured, if it was given."""
        if key in self:
            self._declined[key] = f"{self._declined[key]}; {reason}" if key in self._declined else reason

    def error(self, key: str, text: str) -> InputError:
        """Return an error that names the key and its source."""
        return InputError(f"{self._values[key][1]}{key} {text}")

    def report(self, sections: Collection[str]) -> None:
        """Warn of each key of those sections that is not honoured in full."""
        groups: dict[str, list[str]] = {}
        for key in self._values:
            if key in self and key.partition(".")[0] in sections and (key in self._declined or key not in self._taken):
                groups.setdefault(self._declined.get(key, "has no counterpart here"), []).append(key)
        if groups:
            lines = "".join(f"\n- {', '.join(names)}: {reason}." for reason, names in groups.items())
            log.warning("These keys of PyTorch Connectomics are not honoured, or only in part:%s", lines)


def _parse_literal(value: Any) -> Any:
    """Parse None and tuples, which PyTC's files write as Python does."""
    if value == "None":
        return None
    if isinstance(value, str) and value.startswith("(") and not value.strip("()0123456789.,e+- "):
        return [yaml.safe_load(part) for part in value.strip("()").split(",") if part.strip(" -")]
    return value
