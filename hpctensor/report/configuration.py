"""A model's configuration as a page shows it: without folders, and without the labels of hidden modes."""

import io
from collections.abc import Collection
from pathlib import PurePath

from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from hpctensor.words import HIDDEN

# Their values are cells of the tables. Such a value may be any mode's label, and may look like a path.
_QUOTING_CELLS = ("where", "derive", "missing_values", "pairs")


def shown_configuration(text: str, hidden: Collection[str]) -> str:
    """Returns the YAML with each file's name alone. With `hidden` modes, their keys and all quoted cells are masked."""
    yaml, shown = YAML(typ="safe", pure=True), io.StringIO()
    if root := yaml.compose(text):
        yaml.serialize(_shown(root, "", hidden), shown)
    return shown.getvalue()


def _shown(node: Node, key: str, hidden: Collection[str]) -> Node:
    """`key` is the one under which the node stands."""
    mask = ScalarNode("tag:yaml.org,2002:str", HIDDEN)
    if key in _QUOTING_CELLS:
        return mask if hidden else node
    if isinstance(node, ScalarNode):
        path = PurePath(node.value)
        return ScalarNode(node.tag, path.name) if path.is_absolute() else node
    if isinstance(node, SequenceNode):
        node.value = [_shown(item, key, hidden) for item in node.value]
    elif key == "modes" and _defines_any(node, hidden):
        return mask
    else:
        for n, (name, own) in enumerate(node.value):
            is_hidden = key == "modes" and (name.value in hidden or _defines_any(own, hidden))
            node.value[n] = name, mask if is_hidden else _shown(own, name.value, hidden)
    return node


def _defines_any(keys: Node, modes: Collection[str]) -> bool:
    """Whether these are the keys of one of the modes, by their `name` or their `factor`."""
    pairs = keys.value if isinstance(keys, MappingNode) else ()
    return any(key.value in ("name", "factor") and str(own.value) in modes for key, own in pairs)
