"""Detection of the number or time format of a single cell."""

import re

_NUMBER = re.compile(r"[-+\u2212]?[.,]?\d[\d.,' \u00a0\u202f]*([eE][-+]?\d+)?")
# A group with a one-letter name corresponds to the strftime directive with that letter.
_WEEKDAY = r"(?:(?P<A>(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*),? )?"
_DATE = (
    r"(?P<first>\d{1,4}|[a-z]{3,9})(?:[-/ ]|\. ?|(?<=\d)(?=[a-z]))(?P<second>\d{1,2}|[a-z]{3,9})"
    r"(?:[-/ ]|[.,] ?|(?<=[a-z])(?=\d))(?P<third>\d{4}|\d{1,2})"
)
_TIME = (
    r"(?P<H>\d{1,2})(?:[:.](?P<M>\d\d)(?:[:.](?P<S>\d\d)(?:(?P<fraction>\.\d+)|[,: ](?P<digits>\d+))?)?)?"
    r" ?(?P<p>[ap]m)? ?(?:z|utc|gmt)?(?P<offset>[-+]\d\d(?::?\d\d)?)?"
)
_SUPPORTED_FORMATS = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?P<Y>(19|20)\d\d)(?P<m>[01]\d)(?P<d>[0-3]\d)(?:[t_ -]?(?P<H>[0-2]\d):?(?P<M>[0-5]\d):?(?P<S>\d\d)?z?)?",
        rf"{_WEEKDAY}(?P<B>[a-z]{{3}}) (?P<d>\d\d?) (?P<H>\d\d):(?P<M>\d\d):(?P<S>\d\d) (?:utc |gmt )?(?P<Y>\d{{4}})",
        rf"{_WEEKDAY}{_DATE}(?:(?:[t_:-]|,? +| - | @ ){_TIME})?",
        rf"(?=\d\d?:){_TIME},? {_DATE}",
    )
)
_ANY_TIME = re.compile(
    r"(?=.{0,40}$)(?!\D*(?:gmt|utc))"
    r"(?:(?:[^\W\d]{2,9}[.,]? ){0,2}[-\d/., @]*(?:[^\W\d]{3,9}[-\d/., @]+)?[t:]?(?<!\d)\d{1,2}:\d\d(?!\d).*"
    r"|\d{1,4}([-/.])(?:\d{1,2}|[a-z]{3})\1(?:\d{1,2}|\d{4})(?:[t_ ].*)?"
    r"|(?:\d{1,2} [a-z]{3,9}|[a-z]{3,9} \d{1,2},) \d{4}|\d{8}[t_ -]\d{4,6}z?)",
    re.IGNORECASE,
)
TIME_OF_DAY = re.compile(r"\d{1,2}:\d\d(:\d\d([.,:]\d+)?)?( ?[ap]m)?(z|[-+]\d\d:?\d\d)?", re.IGNORECASE)


def is_time_like(cell: str) -> bool:
    """Whether `cell` resembles a date or time. Unsupported formats match too, so they are rejected, not ignored."""
    if cell.lstrip("-").replace(".", "", 1).isdigit():  # the common case, which avoids a slow pattern
        return False
    return bool(_ANY_TIME.fullmatch(" ".join(cell.split())))


def is_number_like(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def infer_time_format(cell: str, date_order: str | None) -> str | None:
    """Return the strftime format of a date or datetime, or None if it is unsupported or ambiguous.

    `date_order` ("dmy", "mdy" or "ymd") applies only if the cell does not determine the order itself.
    """
    match = next(filter(None, (pattern.fullmatch(cell) for pattern in _SUPPORTED_FORMATS)), None)
    if not match:
        return None
    groups = {name: text for name, text in match.groupdict().items() if text}
    directives = {
        "fraction": ".f",
        "digits": f"{len(groups.get('digits', ''))}f",
        "offset": "#z",
        "H": "I" if "p" in groups else "H",
    }
    if "first" in groups:
        if not (date_order := _infer_date_order(groups["first"], groups["second"], groups["third"], date_order)):
            return None
        for directive, name in zip(date_order, ("first", "second", "third"), strict=True):
            directives[name] = "B" if groups[name].isalpha() else "Y" if len(groups[name]) == 4 else directive
    time_format = cell
    for name in sorted(groups, key=match.start, reverse=True):
        time_format = f"{time_format[: match.start(name)]}%{directives.get(name, name)}{time_format[match.end(name) :]}"
    return time_format


def _infer_date_order(first: str, second: str, third: str, default_order: str | None) -> str | None:
    if first.isalpha() or len(first) == 4:
        return "mdy" if first.isalpha() else "ymd"
    if second.isalpha():
        return "ymd" if default_order == "ymd" and len(third) < 4 else "dmy"
    return default_order
