"""String formats. Each pattern allows only what pydantic and zod take, if not all of it."""

# llguidance enforces these. JSON Schema makes any format that a validator does not know a comment.
BUILT_IN = frozenset(
    ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"]
)

_HEX = "[0-9a-fA-F]"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_IPV6 = "|".join(
    [f"{_GROUP}(:{_GROUP}){{7}}", f"::({_GROUP}(:{_GROUP}){{0,6}})?", f"({_GROUP}:){{7}}:"]
    + [f"({_GROUP}:){{{n}}}:({_GROUP}(:{_GROUP}){{0,{6 - n}}})?" for n in range(1, 7)]
)
_IPV4_PREFIXED = f"{_IPV4}/(3[0-2]|[12]?[0-9])"
_IPV6_PREFIXED = f"({_IPV6})/(12[0-8]|1[01][0-9]|[1-9]?[0-9])"
_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_YEAR = "[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9]"
_DATE = (
    f"(({_YEAR})-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    f"|(0[13578]|1[02])-31)|({_LEAP_YEAR})-02-29)"
)
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_EMAIL = r"[\w+-]+([.'][\w+-]+)*@([A-Za-z0-9]+(-[A-Za-z0-9]+)*\.)+[A-Za-z]{2,}"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(signs: str) -> str:
    digit = f"[A-Za-z0-9{signs}]"
    return f"({digit}{{4}})*({digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


PATTERNS = {
    # llguidance's own allow a leap day in any year, a 60th second and a host without a dot.
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": _EMAIL,
    "name-email": rf"{_EMAIL}|\w+( \w+)* <{_EMAIL}>",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **dict.fromkeys(["ipv4interface", "ipv4network"], _IPV4_PREFIXED),
    **dict.fromkeys(["ipv6interface", "ipv6network"], _IPV6_PREFIXED),
    **dict.fromkeys(["ipvanyinterface", "ipvanynetwork"], f"{_IPV4_PREFIXED}|{_IPV6_PREFIXED}"),
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "multi-host-uri": r"[a-z][a-z0-9+.-]*://[!#-\[\]-~]+",
    "fraction": r"-?[0-9]+(/[1-9][0-9]*|\.[0-9]+)?",
}
