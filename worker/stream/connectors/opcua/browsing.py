"""Resolves a source's `nodes` to variables. A variable's tag is its browse path below Objects."""

import re
from dataclasses import dataclass, field
from itertools import batched
from typing import NamedTuple, cast

from asyncua import Client, Node, ua
from asyncua.ua.uaerrors import UaStatusCodeError, UaStringParsingError

from worker.inputs.config import InputConfig, SourceConfig
from worker.inputs.decoding.tag_resolver import TagResolver
from worker.inputs.tags import read_tag_table
from worker.inputs.values import MAX_ARRAY_LENGTH
from worker.stream.connectors.connection import ConnectionFailedError

MAX_NODE_COUNT = 100_000
MAX_PATH_DEPTH = 32
NODES_PER_REQUEST = 100  # Controllers refuse larger requests.

_NODE_ID_PATTERN = re.compile(r"(?:ns=\d+;|nsu=(?P<uri>[^;]+);)?(?P<identifier>[isgb]=.+)")
_OBJECTS_PREFIX_PATTERN = re.compile(r"/?(?:(?:0:)?Root/)?(?:(?:0:)?Objects(?:/|$))?")
_BROWSED_CLASSES = cast(ua.NodeClass, ua.NodeClass.Object | ua.NodeClass.Variable)


class Variable(NamedTuple):
    node: Node
    tag: str


@dataclass
class BrowseResult:
    variables: list[Variable] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # Each names a node that is left out, and the cause.


class _UnknownNodeError(Exception):
    pass


async def find_variables(client: Client, config: InputConfig, source: SourceConfig) -> BrowseResult:
    """Return the variables of `source`. Raises ConnectionFailedError if it has none."""
    result = BrowseResult()
    paths: dict[Node, str] = {}
    for entry in source.nodes:
        try:
            node, path = await _resolve_entry(client, entry)
            if await node.read_node_class() == ua.NodeClass.Variable and not await _is_structure(node):
                paths.setdefault(node, path)
            elif descendants := await _list_numeric_descendants(client, node, path):
                paths = descendants | paths
            else:
                raise _UnknownNodeError("it has no numeric variable")
        except (_UnknownNodeError, UaStatusCodeError, UaStringParsingError) as error:
            result.problems.append(f"{entry} ({error})")

    tag_table = read_tag_table(config.tags)
    resolver = TagResolver(source.resolve_mapping(), tag_table, config.limits.sensors)
    nodes_by_sensor: dict[tuple[str, str], str] = {}
    for node, path in sorted(paths.items(), key=lambda item: (item[1], item[0].nodeid.to_string())):
        node_id = node.nodeid.to_string()
        tag = node_id if tag_table.find_tag(node_id) else path
        bindings = resolver.resolve_signature((None, tag))
        if isinstance(bindings, str):
            result.problems.append(f"{node_id} ({bindings})")
            continue
        for binding in bindings:  # There is none if the tag table ignores the tag.
            other_id = nodes_by_sensor.setdefault((binding.asset, binding.sensors[0].casefold()), node_id)
            if other_id == node_id:
                result.variables.append(Variable(node, tag))
            else:
                result.problems.append(f"{node_id} (it has the name of {other_id}: rename it in the tag table)")
    if not result.variables:
        raise ConnectionFailedError(f"`nodes` gives no variable: {'; '.join(result.problems[:3]) or 'all are ignored'}")
    return result


async def _resolve_entry(client: Client, entry: str) -> tuple[Node, str]:
    """Return the node for a node id or a browse path, and its path without namespace indices."""
    if match := _NODE_ID_PATTERN.fullmatch(entry):
        if uri := match["uri"]:
            if uri not in (uris := await client.get_namespace_array()):
                raise _UnknownNodeError(f"the server has no namespace {uri}")
            entry = f"ns={uris.index(uri)};{match['identifier']}"
        node = client.get_node(ua.NodeId.from_string(entry))
        return node, await _find_path(client, node)
    node = client.nodes.objects
    names = []
    for segment in filter(None, _OBJECTS_PREFIX_PATTERN.sub("", entry, count=1).split("/")):
        children = await node.get_children_descriptions(nodeclassmask=_BROWSED_CLASSES)
        matches = [child for child in children if segment in (child.BrowseName.Name, child.BrowseName.to_string())]
        if len({child.NodeId for child in matches}) != 1:
            choices = ", ".join(child.BrowseName.to_string() for child in (matches or children)[:10])
            raise _UnknownNodeError(f"{segment!r} is not exactly one of: {choices}")
        node = client.get_node(matches[0].NodeId)
        names.append(matches[0].BrowseName.Name or "")
    return node, "/".join(names)


async def _find_path(client: Client, node: Node) -> str:
    """Follow the first parent of each node up to Objects."""
    if node == client.nodes.objects:
        return ""
    names = [(await node.read_browse_name()).Name or ""]
    while len(names) < MAX_PATH_DEPTH:
        parents = await node.get_references(ua.NodeIds.HierarchicalReferences, ua.BrowseDirection.Inverse)
        if not parents or parents[0].NodeId == client.nodes.objects.nodeid:
            break
        node = client.get_node(parents[0].NodeId)
        names.append(parents[0].BrowseName.Name or "")
    return "/".join(reversed(names))


async def _is_structure(node: Node) -> bool:
    value = (await node.read_data_value(raise_on_bad_status=False)).Value
    return value is not None and value.VariantType == ua.VariantType.ExtensionObject


async def _list_numeric_descendants(client: Client, root: Node, root_path: str) -> dict[Node, str]:
    """Return the shortest path of each variable below `root`, without properties and the server's diagnostics."""
    visited = {root}
    variables: dict[Node, str] = {}
    level = {root: root_path}
    while level:
        containers: dict[Node, str] = {}
        candidates: dict[Node, str] = {}
        for parent, parent_path in level.items():
            for child in await parent.get_children_descriptions(nodeclassmask=_BROWSED_CLASSES):
                node = client.get_node(child.NodeId)
                name = child.BrowseName.Name or ""
                is_internal = child.NodeId.NamespaceIndex == 0 and child.BrowseName.NamespaceIndex == 0
                is_property = child.ReferenceTypeId == ua.NodeIds.HasProperty
                if not (node in visited or is_internal or is_property or name.startswith("_")):
                    visited.add(node)
                    is_variable = child.NodeClass == ua.NodeClass.Variable
                    (candidates if is_variable else containers)[node] = f"{parent_path}/{name}".removeprefix("/")
            if len(visited) > MAX_NODE_COUNT:
                raise _UnknownNodeError(f"it has over {MAX_NODE_COUNT:,} nodes")
        for nodes in batched(candidates, NODES_PER_REQUEST, strict=False):
            for node, data_value in zip(nodes, await client.read_attributes(nodes), strict=True):
                variant = data_value.Value or ua.Variant()
                if variant.VariantType == ua.VariantType.ExtensionObject:  # Its members are variables below it.
                    containers[node] = candidates[node]
                elif _may_be_numeric(variant.Value):
                    variables[node] = candidates[node]
        level = containers
    return variables


def _may_be_numeric(value: object) -> bool:
    """A variable without a value may only be unavailable now."""
    if isinstance(value, list):
        return 0 < len(value) <= MAX_ARRAY_LENGTH and isinstance(value[0], int | float)
    return isinstance(value, int | float | None)
