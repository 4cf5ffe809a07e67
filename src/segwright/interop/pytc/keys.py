"""A configuration's keys, and an account of those that were honoured."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

import yaml
from pydantic import ConfigDict, TypeAdapter, ValidationError

from segwright.errors import InputError

SECTIONS = ("SYSTEM", "MODEL", "DATASET", "AUGMENTOR", "SOLVER", "MONITOR", "INFERENCE")
_LENIENT = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
log = logging.getLogger(__name__)


class Keys:
    """A key that is absent is left to the planner, and does not take PyTC's default."""

    def __init__(self) -> None:
        self._values: dict[str, tuple[Any, str]] = {}
        self._taken: set[str] = set()
        self._declined: dict[str, str] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._values and self._values[key][0] is not None

    def sifted(self, tree: Mapping[Any, Any], where: str) -> dict[Any, Any]:
        """Keeps those that are PyTC's, and returns the others."""
        others = {}
        for name, value in tree.items():
            if (key := str(name).strip().upper()).partition(".")[0] not in SECTIONS:
                others[name] = value
            elif isinstance(value, Mapping):
                self.sifted({f"{key}.{str(inner).strip()}": part for inner, part in value.items()}, where)
            else:
                self._values[key] = _literal(value), where
        return others

    def take(self, key: str, kind: Any, default: Any = None) -> Any:
        if key not in self:
            return default
        self._taken.add(key)
        try:
            return TypeAdapter(kind, config=_LENIENT).validate_python(self._values[key][0])
        except ValidationError as error:
            raise self.error(key, f"cannot be {self._values[key][0]!r:.60}: {error.errors()[0]['msg']}.") from error

    def choose(self, key: str, options: Mapping[Any, Any]) -> Any:
        """What the key's value stands for here. None if it is absent, or none of those."""
        value = self.take(key, str | bool)
        table = {str(name).lower(): meaning for name, meaning in options.items()}
        if value is not None and str(value).lower() not in table:
            self.decline(key, f"{value} is not available, only {', '.join(map(str, options))}")
        return table.get(str(value).lower())

    def settled(self, *keys: str) -> None:
        """For those that need nothing done."""
        self._taken.update(keys)

    def decline(self, key: str, why: str) -> None:
        if key in self:
            self._declined[key] = f"{self._declined[key]}; {why}" if key in self._declined else why

    def error(self, key: str, text: str) -> InputError:
        return InputError(f"{self._values[key][1]}{key} {text}")

    def report(self, sections: Collection[str]) -> None:
        """Names each key of those sections that is not honoured in full."""
        left = [key for key in self._values if key in self and key.partition(".")[0] in sections]
        groups: dict[str, list[str]] = {}
        for key in (key for key in left if key in self._declined or key not in self._taken):
            groups.setdefault(self._declined.get(key, "has no counterpart here"), []).append(key)
        if groups:
            lines = "".join(f"\n- {', '.join(names)}: {why}." for why, names in groups.items())
            log.warning("These keys of PyTorch Connectomics are not honoured, or only in part:%s", lines)


def _literal(value: Any) -> Any:
    """Its files write None and tuples as Python does."""
    if value == "None":
        return None
    if isinstance(value, str) and value.startswith("(") and not value.strip("()0123456789.,e+- "):
        return [yaml.safe_load(part) for part in value.strip("()").split(",") if part.strip(" -")]
    return value
