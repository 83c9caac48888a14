"""A string's format and pattern."""

import re

UUID = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
_ENFORCED = ("date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# What a finite automaton cannot do: lookaround and backreferences. Escapes and classes are matched to pass over them.
_IRREGULAR = re.compile(r"(\(\?<?[=!]|\\[1-9]|\\k<|\(\?P=|\\[bB])|\\.|\[\^?(?:\\.|[^\]\\])*+\]?", re.DOTALL)
_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"  # how pydantic's patterns for a Decimal begin
_NO_STRAY_DOTS = r"^(?!\.)(?!.*\.\.)"  # and zod's for an email address
_DECIMAL_DIGITS = re.compile(r"\(\?:\\d\{0,(\d\d?)\}")
_DECIMAL_PLACES = re.compile(r"\\\.\??\\d\{0,(\d\d?)\}")


def for_format(name: object) -> dict[str, str]:
    """JSON Schema makes a format an annotation, so one that llguidance does not know asks for nothing."""
    if name in ("time", "date-time"):  # without leap seconds, which Python and JavaScript refuse
        return {"format": str(name), "pattern": ":[0-5][0-9]:[0-5]"}
    if name in _ENFORCED:
        return {"format": str(name)}
    if isinstance(name, str) and re.fullmatch("uuid[1-8]", name):  # pydantic's UUID4 and its kin
        digit = "[0-9a-f]"
        return {"pattern": f"^{digit}{{8}}-{digit}{{4}}-{name[-1]}{digit}{{3}}-[89ab]{digit}{{3}}-{digit}{{12}}$"}
    return {}


def regular(pattern: str) -> str | None:
    """A pattern that can be enforced and allows no more than this one, if one is known."""
    if pattern.startswith(_DECIMAL):
        return _decimal(pattern)
    if any(found[1] for found in _IRREGULAR.finditer(pattern)):
        return None
    return _IRREGULAR.sub(_with_plain_brackets, pattern)


def enforceable(pattern: str) -> list[str] | None:
    """The same, as patterns that all have to match."""
    if pattern.startswith(_NO_STRAY_DOTS) and (rest := regular("^" + pattern.removeprefix(_NO_STRAY_DOTS))):
        return [rest, r"^[^.]+(\.[^.]+)*$"]
    return None if (one := regular(pattern)) is None else [one]


def _with_plain_brackets(found: re.Match[str]) -> str:
    """Inside a class, [ is a plain character to JavaScript and Python, and opens another class to llguidance."""
    if not found[0].startswith("["):
        return found[0]
    return "[" + re.sub(r"(\\.|\[:)|\[", lambda inner: inner[1] or r"\[", found[0][1:])


def _decimal(pattern: str) -> str:
    digits, places = (
        found and found[1] for found in (_DECIMAL_DIGITS.search(pattern), _DECIMAL_PLACES.search(pattern))
    )
    if digits and not places:  # so many digits in all
        shapes = [(str(whole), str(int(digits) - whole)) for whole in range(1, int(digits) + 1)]
    else:
        shapes = [(digits or "", places or "")]
    options = [
        ("0" if whole == "0" else f"[0-9]{{1,{whole}}}") + ("" if after == "0" else rf"(\.[0-9]{{1,{after}}})?")
        for whole, after in shapes
    ]
    return f"^-?({'|'.join(options)})$"
