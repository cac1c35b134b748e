"""Random mutation of JSON messages, for fuzzing the decoder."""

import copy
import json
import math

from tests.support.layouts import build_message

EDGE_CASE_VALUES = [
    *(None, True, False, 0, 1, -1, 1.0, 192, 2**31, 2**63, 10**400, 1e30, -0.0, math.nan, math.inf, 1798884000.5),
    *("", " ", "7", " 7.5 ", "1e3", "1_0", "nan", "null", "ON", "Calc Failed", "Good", "Bad"),
    *("a.b.c", 'a"b', "\n", "é"),
    *("2027-01-02T10:00:00", "2027-01-02 10:00:00.1234567+02:00", "0001-01-01T00:00:00Z", "1798884000000", "\ud800"),
    *([], {}, [1, 2], [{}], {"Value": 3}, {"Code": 2**31}, {"Body": 4}, {"value": 192}),
]
FIELD_NAMES = [
    *("asset", "time", "timestamp", "values", "value"),
    *("quality", "Quality", "Status", "Value", "isNull", "x", ""),
]
EDGE_CASE_KEYS = [None, b"\xff", b"", b"other", b'{"payload":"p"}']


def mutate_message(message, random):
    """Return a copy of `message` with up to four nodes changed, and sometimes its bytes or its key."""
    root = json.loads(message.value())
    for _ in range(random.choice([1, 1, 2, 4])):
        _mutate_random_node(root, random)
    payload = json.dumps([root, root] if random.random() < 0.05 else root).encode()
    draw = random.random()
    offset = random.randrange(len(payload))
    if draw < 0.2:
        prefix = payload[:offset]
        suffix = payload[offset + 1 :]
        payload = random.choice([prefix, prefix + random.randbytes(1) + suffix, prefix + suffix])
    return build_message(payload, random.choice(EDGE_CASE_KEYS) if draw > 0.9 else message.key())


def _mutate_random_node(root, random):
    """Replace, delete or add one child of a random container in `root`."""
    node = root
    while random.random() < 0.75 and (containers := list(filter(_list_children, _list_children(node)))):
        node = random.choice(containers)
    value = copy.deepcopy(random.choice(EDGE_CASE_VALUES))
    if not node:
        return
    key = random.choice(list(node) if isinstance(node, dict) else range(len(node)))
    draw = random.random()
    if draw < 0.55:
        node[key] = value
    elif draw < 0.75:
        del node[key]
    elif isinstance(node, dict):
        node[random.choice(FIELD_NAMES)] = value


def _list_children(node):
    return list(node.values()) if isinstance(node, dict) else node if isinstance(node, list) else []
