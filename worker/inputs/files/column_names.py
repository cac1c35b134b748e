"""Patterns that infer a column's role from its name. They match name keys, which ignore case and punctuation."""

import re

from worker.inputs.tags import normalize_name

TIME = re.compile(
    r"(source|event|sample|reading|local|utc|unix|epoch|elapsed|relative)?"
    r"((?P<abbreviation>t|ts)|tstamp|time|times|timestamp|timestep|timestring|xvalue|date|datetime|dateandtime|epoch"
    r"|zeit|zeitpunkt|zeitstempel|datum|uhrzeit)"
    r"(utc|gmt|local|(?:in)?(?P<unit>s|sec|seconds|ms|us|ns|min|minutes|h|hr|hours))?"
)
DATE_COMPONENT = re.compile(r"year|month|week|weekday|day|hour|minute|second|milliseconds?|millitm|msec")
ASSET = re.compile(
    r"(asset|machine|equipment|device|turbine)(id|name|no|num|number)?"
    r"|(unit|pump|motor|engine|compressor|station|well)(id|name|no|num|number)"
)
TAG = re.compile(
    r"(tag|var|variable|sensor|signal|point|metric|item|parameter|channel|field|entity|series)(id|name)?|name"
)
# Columns of a long layout that, together with the tag, identify a series.
DIMENSION = re.compile(r"(measurement|location|site|plant|building|floor|room|area|zone|line|host|instance)(id|name)?")
VALUE = re.compile(r"(var|tag|sensor|v|float)?value|val|v|reading|wert")
QUALITY = re.compile(r"(opc|data)?quality|q|validity|status|statuscode|good|dataintegrity")
FAULT_FLAG = re.compile(
    r"(is|normal|has|machine)?(anomaly|anomalous|anomalies|outlier|attack|labels?|fault|faulty|failure)"
    r"(flag|label|number)?|attflag|groundtruth"
)
LABEL = re.compile(rf"(?:{FAULT_FLAG.pattern})(type|score|code|id|class)?|changepoint|class|target|rul")
ROW_NUMBER = re.compile(r"(row|record|sample|seq|sequence|line)?(id|no|nr|num|number|index)?|idx|udi|cycle")
INDEX = re.compile(r"index|unnamed\d+|indexlevel\d+")

_LABEL_WORD = re.compile(r"(?<![a-z])(anomaly|anomalous|outlier|label|(?<!of.)attack)(?![a-z])")


def sanitize_name(name: str) -> str:
    """Normalize `name` and remove its non-printable characters."""
    return "".join(filter(str.isprintable, normalize_name(name)))


def to_name_key(name: str) -> str:
    """Return the case-folded letters and digits of `name`, for comparison."""
    return "".join(filter(str.isalnum, name.casefold()))


def matches_role(role: re.Pattern[str], name: str) -> bool:
    return bool(role.fullmatch(to_name_key(name)))


def is_time_name(name: str) -> bool:
    """Whether `name` can only denote a time. False for `T` and `Tmin`, which may be temperatures."""
    match = TIME.fullmatch(to_name_key(name))
    return bool(match and not match["abbreviation"])


def is_label_name(name: str) -> bool:
    return matches_role(LABEL, name) or bool(_LABEL_WORD.search(name.casefold()))


def get_default_name(column: int) -> str:
    """Return the name for an unnamed column at this zero-based index."""
    return f"column {column + 1}"
