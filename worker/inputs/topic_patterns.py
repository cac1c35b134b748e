"""Translation of a topic pattern for Kafka's subscription, so that it selects the topics that `re.match` does.

librdkafka matches with POSIX extended expressions, which lack `\\d`. With `group.protocol=consumer`, the broker matches
the whole name with RE2. The translation uses only the syntax that both share.
"""

import re
import string

_TOPIC_CHARACTERS = string.ascii_letters + string.digits + "._-"  # In a POSIX bracket expression, "-" must be last.
_TOKEN_PATTERN = re.compile(
    r"(?P<character_set>\[\^?\]?(?:\\.|[^\]\\])*\]|\\[dDwWsS\W_])"
    r"|(?P<group>\((?:\?:|\?P<\w+>|(?!\?)))"
    r"|(?P<quantifier>[*+?]|\{\d+(?:,\d*)?\})\??(?!\+)"
    r"|(?P<literal>[-\w.^$|)])"
    r"|(?P<unsupported>.)",
    re.ASCII | re.DOTALL,
)


def translate_topic_pattern(topic: str) -> str:
    """Return the subscription for a topic name or a valid pattern. Raises ValueError if Kafka has no equivalent."""
    if not topic.startswith("^"):
        return topic
    return f"^({_TOKEN_PATTERN.sub(_translate_token, topic[1:])}).*"


def _translate_token(token: re.Match[str]) -> str:
    if token["character_set"]:
        if characters := "".join(re.findall(token[0], _TOPIC_CHARACTERS)):
            return f"[{characters}]"
        return "[ ]"  # matches no topic
    if token["unsupported"]:
        raise ValueError(
            f"Kafka does not support {token.string[token.start() :]!r} in the topic pattern ^{token.string}"
        )
    return "(" if token["group"] else token["quantifier"] or token[0]
