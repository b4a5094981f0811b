"""Units of length and time. A unit is stored by its name in pint, and shown by its OME symbol."""

import re
from functools import cache
from threading import Lock
from typing import Any

PIXEL = "pixel"
_MICRO = "\N{MICRO SIGN}"
_GREEK_MU = "\N{GREEK SMALL LETTER MU}"
_SI_PREFIXES = {
    "yotta": "Y", "zetta": "Z", "exa": "E", "peta": "P", "tera": "T", "giga": "G", "mega": "M",
    "kilo": "k", "hecto": "h", "deca": "da", "": "", "deci": "d", "centi": "c", "milli": "m",
    "micro": _MICRO, "nano": "n", "pico": "p", "femto": "f", "atto": "a", "zepto": "z",
    "yocto": "y",
}  # fmt: skip
# The enumerations UnitsLength and UnitsTime of the OME schema, by name in pint.
# pint gives some of these symbols another meaning: its "pt" is a pint.
_OME_SYMBOLS = {
    **{f"{prefix}meter": f"{symbol}m" for prefix, symbol in _SI_PREFIXES.items()},
    **{f"{prefix}second": f"{symbol}s" for prefix, symbol in _SI_PREFIXES.items()},
    "angstrom": "\N{LATIN CAPITAL LETTER A WITH RING ABOVE}",
    "thou": "thou",
    "point": "pt",
    "inch": "in",
    "foot": "ft",
    "yard": "yd",
    "mile": "mi",
    "astronomical_unit": "ua",
    "light_year": "ly",
    "parsec": "pc",
    "minute": "min",
    "hour": "h",
    "day": "d",
    PIXEL: PIXEL,
}
# Spellings that ImageJ and users write.
_ALIASES = {
    "micrometer": ("um", "micron", "microns"),
    "angstrom": ("A", "\N{ANGSTROM SIGN}"),
    "inch": ("inches",),
    "microsecond": ("us",),
    "millisecond": ("msec",),
    "second": ("sec",),
    "hour": ("hr",),
    PIXEL: ("pixels", "dimensionless", ""),
}
_NAMES = {
    spelling: name
    for name, symbol in _OME_SYMBOLS.items()
    for spelling in (name, symbol, *_ALIASES.get(name, ()))
}
_registry_lock = Lock()


def parse_unit(spelling: Any) -> str:
    """Return the name of a unit, such as "micrometer" for "um". Other text is returned as it is."""
    # ImageJ escapes non-ASCII characters, as in \u00B5m.
    text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda code: chr(int(code[1], 16)), str(spelling).strip())
    text = text.replace(_GREEK_MU, _MICRO)
    return _NAMES.get(text, _NAMES.get(text.lower(), text))


def format_unit(unit: Any) -> str:
    """Return the symbol of a pint unit or unit name, such as "µm" for "micrometer"."""
    name = parse_unit(unit)
    if name in _OME_SYMBOLS:
        return _OME_SYMBOLS[name]
    pint_unit = find_pint_unit(name)
    # Table columns have the micro sign; pint prints the Greek letter.
    return name if pint_unit is None else f"{pint_unit:~P}".replace(_GREEK_MU, _MICRO)


@cache
def find_pint_unit(name: str) -> Any:
    """Return the pint unit called `name`, or None if pint defines none."""
    import pint  # Slow to import.

    with _registry_lock:  # The registry loads its definitions on first use.
        registry = pint.get_application_registry()
        return registry.Unit(name) if name.isidentifier() and name in registry else None


@cache
def get_conversion_factor(source: str | None, target: str | None) -> float | None:
    """Return the size of the unit `source` in the unit `target`; None if they are incompatible."""
    if source == target:
        return 1.0
    if source is None or target is None:
        return None
    source_unit, target_unit = find_pint_unit(source), find_pint_unit(target)
    if source_unit is None or target_unit is None:
        return None
    if not source_unit.is_compatible_with(target_unit):
        return None
    return float(f"{(1.0 * source_unit).m_as(target_unit):.15g}")


def convert_to_ome_unit(size: float, unit: str) -> tuple[float, str]:
    """Return a size and its symbol, in metres or seconds if OME has no symbol for `unit`."""
    if parse_unit(unit) not in _OME_SYMBOLS:
        for base_unit in ("meter", "second"):
            if factor := get_conversion_factor(unit, base_unit):
                return size * factor, _OME_SYMBOLS[base_unit]
    return size, format_unit(unit)
