"""Sizes that a config spells in another library's way.

A config class keeps any key that it is given and falls back to its own default for any that it misses, so
`d_model` in a config that needs `hidden_size` would give another model in silence.

Such a size is used if its name has only one meaning and the class's own key is absent. The report names any
other size that the class ignores, and the default that applied.
"""

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from transformers import PreTrainedConfig

from labkit.errors import InputError

# The names in each line mean the same in every library. `hidden_dim` is absent because it does not.
_WIDTH = ("hidden_size", "d_model", "n_embd", "n_embed", "dim", "model_dim")
_DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_SYNONYMS = (
    _WIDTH,
    _DEPTH,
    ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    ("num_key_value_heads", "n_kv_heads", "n_kv_head", "num_kv_heads", "n_head_kv"),
    ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "d_ff"),
    ("vocab_size", "n_vocab"),
    ("num_local_experts", "num_experts", "n_routed_experts", "n_experts"),
)
_SIZE = re.compile(r"(size|dim|layers?|heads?|experts|rank)$|^(d|n)_")
_NOT_A_SIZE = re.compile(r"token|rope|_ids?$|id2|2id|^max_|length|^use_|_config$|^task_|^num_beam|^top_k$")


def respelled(given: dict[str, object], kind: type[PreTrainedConfig]) -> tuple[dict[str, object], str]:
    """The settings with their sizes under the names that the class reads, and a note if any was renamed."""
    settings = dict(given)
    renamed = []
    for synonyms in _SYNONYMS:
        own = _own_names(kind, synonyms) & kind.__dataclass_fields__.keys()
        present = [name for name in synonyms if name in given]
        foreign = [name for name in present if type(given[name]) is int]
        if len(own) != 1 or not foreign or any(_reads(kind, name) for name in present):
            continue
        right_name = own.pop()
        values = {settings.pop(name) for name in foreign}
        if len(values) > 1:
            raise InputError(f"{' and '.join(foreign)} disagree, and mean the same. Set only {right_name}.")
        settings[right_name] = values.pop()
        renamed.append(f"{foreign[0]} as {right_name}")
    note = f"transformers' {kind.__name__} has other names for some keys, so labkit read"
    return settings, f"{note} {', '.join(renamed)}." if renamed else ""


def default_sizes(given: dict[str, object], config: PreTrainedConfig) -> Iterator[str]:
    """A note if the class may have ignored a size, or if it chose the width or the depth itself."""
    kind = type(config)
    stated = _own_names(kind, given)
    defaults = {}
    for name, field in kind.__dataclass_fields__.items():
        is_size = _SIZE.search(name) and not name.startswith("chunk_size_") and type(field.default) is int
        if is_size and name not in stated and vars(config).get(name) == field.default != 0:
            defaults[name] = field.default
    unused = [name for name, value in given.items() if _is_size(name, value) and not _reads(kind, name)]
    contradicted = any(
        name in unused and given[name] != getattr(config, synonyms[0], given[name])
        for synonyms in (_WIDTH, _DEPTH)
        for name in synonyms
    )
    if unused and (defaults or contradicted):
        keys = ", ".join(name[:40] for name in unused[:12])
        yield f"transformers' {kind.__name__} ignores these keys of the config: {keys}."
    if defaults and (unused or _own_names(kind, _WIDTH + _DEPTH) & defaults.keys()):
        sizes = ", ".join(f"{name}={value}" for name, value in defaults.items())
        yield f"The config leaves these sizes at the class's defaults, so check them: {sizes}."


def _own_names(kind: type[PreTrainedConfig], names: Iterable[str]) -> set[str]:
    return {kind.attribute_map.get(name, name) for name in names}


def _is_size(name: str, value: object) -> bool:
    values = value.values() if isinstance(value, Mapping) else [value]
    return not _NOT_A_SIZE.search(name) and any(type(each) is int and each > 0 for each in values)


def _reads(kind: type[PreTrainedConfig], name: str) -> bool:
    """Beyond the keys that they declare, a config class and its model read some others by name."""
    if name in kind.attribute_map or name in kind.__dataclass_fields__ or hasattr(kind, name):
        return True
    use = re.compile(rf"""(config\.|(pop|get)\(["']|attr\([\w.]+, ["']){re.escape(name)}\b""")
    files = Path(inspect.getfile(kind)).parent.glob("*.py")
    return any(
        use.search(file.read_text("utf-8")) for file in files if file.name.startswith(("config", "modeling"))
    )
