"""Running many token sequences through a model as one prefix tree.

Each distinct prefix is computed once, and nothing is padded but the attention itself. Training
uses this on a batch, and decoding on the tokens that its cache lacks.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from avatar_engine.core.data import Array

_NAME = "avatar_tree"
_SMALL_SCORES = 8_000_000
_SPARE_KEYS = 2.0  # rows share a block while it has at most this many times the keys of one
_HARMLESS = {"dropout", "position_ids", "use_cache", "output_attentions", "output_hidden_states"}
_HARMLESS |= {"output_router_logits", "return_dict", "cache_position", "logits_to_keep"}

# A probe cannot show that an architecture gives its own logits when sequences share a forward pass,
# since chunks, sparse attention and scaled positions can begin after thousands of tokens. So a type
# is named here once a test has shown it on a tiny model whose windows are tiny too
# (tests/models/test_architectures.py, with AVATAR_ARCHITECTURES=1). Every other type runs as
# transformers runs one sequence.
TREE = frozenset(
    """
    apertus arcee cohere cohere2 deepseek_v2 deepseek_v3 ernie4_5 ernie4_5_moe exaone4 gemma gemma3
    gemma3_text gemma4 gemma4_text gemma4_unified gemma4_unified_text glm glm4 glm4_moe gpt2
    gpt_bigcode gpt_neox granite granitemoe llama ministral ministral3 mistral mistral3 mixtral
    olmo olmo2 olmo3 phi phi3 qwen2 qwen3 qwen3_moe seed_oss smollm3 starcoder2
    """.split()  # noqa: SIM905
)
"""Only causal attention, whole or over a sliding window, passes between their tokens."""
PADDED = TREE | frozenset(
    """
    falcon_h1 gemma2 gpt_oss granitemoehybrid lfm2 lfm2_moe nemotron_h olmoe phimoe qwen2_moe
    qwen3_5_moe_text qwen3_5_text qwen3_next
    """.split()  # noqa: SIM905
)
"""Padding changes nothing for them."""

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_FIXED_ROPE = {"default", "linear", "llama3", "proportional", "yarn"}


class Row(NamedTuple):
    """The slots of a sequence's tokens, of which the last `new` are computed for it."""

    slots: Sequence[int]
    new: int


class Tree:
    """Gives each distinct prefix a slot. Slots are numbered in the order in which they are made."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._slots: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Row:
        slots, before = list(after), len(self.tokens)
        for token in tokens:
            slot = self._slots.setdefault((slots[-1] if slots else -1, token), len(self.tokens))
            if slot == len(self.tokens):
                self.tokens.append(token)
            slots.append(slot)
        return Row(slots, len(self.tokens) - before)


@dataclass
class Cache:
    """Each layer's keys and values, by slot."""

    size: int
    layers: dict[int, tuple[Any, Any]] = field(default_factory=dict)

    def updated(self, layer: int, slots: Any, key: Any, value: Any) -> tuple[Any, Any]:
        if layer not in self.layers:
            self.layers[layer] = tuple(x.new_empty(self.size, *x.shape[1:]) for x in (key, value))
        keys, values = self.layers[layer]
        return keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)


def fits_tree(config: Any) -> bool:
    text = config.get_text_config()
    layers = set(getattr(text, "layer_types", None) or ())
    return (
        {config.model_type, text.model_type} <= TREE
        and layers <= _PLAIN_LAYERS
        and _has_fixed_rope(text)
    )


def can_be_padded(config: Any) -> bool:
    """An encoder's input is padded on the right, as in its training."""
    text = config.get_text_config()
    known = {config.model_type, text.model_type} <= PADDED
    return config.is_encoder_decoder or (known and _has_fixed_rope(text))


def _has_fixed_rope(text: Any) -> bool:
    """The other kinds, such as Phi's `longrope`, change with the longest sequence in the pass."""
    rope = getattr(text, "rope_parameters", None) or {}
    by_layer_type = [each for each in rope.values() if isinstance(each, dict)]
    return all(each.get("rope_type", "default") in _FIXED_ROPE for each in (rope, *by_layer_type))


def enable(model: Any) -> bool:
    """Switch a model to tree attention, if its architecture is known to allow that and a probe
    finds that these weights, under this version of transformers, agree."""
    if not fits_tree(model.config):
        return False
    usual = model.config._attn_implementation
    transformers.AttentionInterface.register(_NAME, _attend)
    # The lowest ids are special tokens, on which rounding in bfloat16 can look like a fault.
    start = min(300, model.get_input_embeddings().num_embeddings - 31)
    sequences = [[start + n for n in (11, 12, *range(k, k + 4))] for k in (13, 27)]
    tree = Tree()
    rows = [tree.add(tokens) for tokens in sequences]
    with torch.no_grad():
        ids = torch.tensor(sequences, device=model.device)
        wanted = model(input_ids=ids, use_cache=False).logits[:, -1].float().log_softmax(-1)
        try:
            model.set_attn_implementation(_NAME)
            found = logits(model, tree, rows, [row.slots[-1] for row in rows], Cache(len(tree)))
            error = (found.float().log_softmax(-1) - wanted).abs().mean()
            if enabled(model) and error < 0.1 * (wanted[0] - wanted[1]).abs().mean():
                return True
        except Exception:  # noqa: BLE001 - an architecture can object in any way
            pass
    model.set_attn_implementation(usual)
    return False


def enabled(model: Any) -> bool:
    return bool(model.config._attn_implementation == _NAME)


def slot_bytes(model: Any) -> int:
    """What one token takes in a `Cache`. It is measured, since layers can differ in shape."""
    tree, cache = Tree(), Cache(1)
    row = tree.add([0])
    with torch.no_grad():
        logits(model, tree, [row], row.slots, cache)
    return sum(states.nbytes for layer in cache.layers.values() for states in layer)


def logits(
    model: Any, tree: Tree, rows: Sequence[Row], wanted: Sequence[int], cache: Cache | None = None
) -> Any:
    """The logits at the `wanted` slots, which must be new. Without a cache, all slots must be."""
    rows = [row for row in rows if row.new]
    if not enabled(model):
        return _padded_logits(model, tree, rows, wanted)
    new = [slot for row in rows for slot in row.slots[-row.new :]]
    positions = [n for row in rows for n in range(len(row.slots) - row.new, len(row.slots))]
    place = {slot: n for n, slot in enumerate(new)}

    def tensor(values: Sequence[int]) -> Any:
        return torch.tensor(values, dtype=torch.long, device=model.device)

    return model(
        input_ids=tensor([tree.tokens[slot] for slot in new])[None],
        position_ids=tensor(positions)[None],
        logits_to_keep=tensor([place[slot] for slot in wanted]),
        use_cache=False,
        tree_plan=_Plan(rows, tensor(new), cache),
    ).logits[0]


def _padded_logits(model: Any, tree: Tree, rows: Sequence[Row], wanted: Sequence[int]) -> Any:
    """For any other model: the rows that no row goes on from, each in full."""
    inner = {slot for row in rows for slot in row.slots[:-1]}
    leaves = [row.slots for row in rows if row.slots[-1] not in inner]
    batches = [leaves] if can_be_padded(model.config) else [[x] for x in leaves]
    parts, order, left = [], dict[int, int](), set(wanted)
    for batch in batches:
        width = max(map(len, batch))
        ids = [[tree.tokens[slot] for slot in row] + [0] * (width - len(row)) for row in batch]
        found = model(input_ids=torch.tensor(ids, device=model.device), use_cache=False).logits
        places = []
        for n, row in enumerate(batch):
            for at, slot in enumerate(row):
                if slot in left:
                    left.remove(slot)
                    order[slot] = len(order)
                    places.append(n * width + at)
        parts.append(found.flatten(0, 1)[places])
    return torch.cat(parts)[[order[slot] for slot in wanted]]


class _Block(NamedTuple):
    """Queries by their place among the new tokens, the slots of their keys, and how far back each
    key is from each query: negative if the query does not see it."""

    queries: Array
    keys: Array
    back: Array


class _Plan:
    """Blocks of about one size are padded to it, and go through attention together."""

    def __init__(self, rows: Sequence[Row], new: Any, cache: Cache | None) -> None:
        self.new, self.cache = new, cache
        sizes = defaultdict(list)
        for block in _blocks(rows):
            sizes[len(block.queries).bit_length() // 2].append(block)
        self._stacks, order, offset = [], np.zeros(len(new), int), 0
        for blocks in sizes.values():
            height, width = np.max([block.back.shape for block in blocks], axis=0)
            queries = np.zeros((len(blocks), height), int)
            keys = np.full((len(blocks), width), blocks[0].keys[0])
            back = np.full((len(blocks), 1, height, width), -1, np.int32)
            for n, block in enumerate(blocks):
                high, wide = block.back.shape
                queries[n, :high], keys[n, :wide] = block.queries, block.keys
                back[n, 0, :high, :wide], back[n, 0, high:, 0] = block.back, 0
                order[block.queries] = offset + n * height + np.arange(high)
            offset += queries.size
            self._stacks.append([torch.from_numpy(x).to(new.device) for x in (queries, keys, back)])
        self.order = torch.from_numpy(order).to(new.device)
        self._masked: dict[int | None, list[tuple[Any, Any, Any]]] = {}

    def stacks(self, window: int | None, dtype: Any) -> list[tuple[Any, Any, Any]]:
        if window not in self._masked:
            self._masked[window] = []
            for queries, keys, back in self._stacks:
                hidden = (back < 0) | (back >= (window or 2**31 - 1))
                mask = torch.zeros_like(back, dtype=dtype).masked_fill_(hidden, -torch.inf)
                self._masked[window].append((queries, keys, mask))
        return self._masked[window]


def _blocks(rows: Sequence[Row]) -> Iterator[_Block]:
    group: list[Row] = []
    keys, longest, first = set[int](), 0, 0
    for row in rows:
        longest = max(longest, len(row.slots))
        if group and len(keys.union(row.slots)) > _SPARE_KEYS * longest:
            yield _block(group, keys, first)
            first += sum(each.new for each in group)
            group, keys, longest = [], set(), len(row.slots)
        group.append(row)
        keys.update(row.slots)
    yield _block(group, keys, first)


def _block(rows: Sequence[Row], slots: set[int], first: int) -> _Block:
    keys, parts = np.array(sorted(slots)), []
    for row in rows:
        depth = np.full(len(keys), len(row.slots), np.int32)
        depth[np.searchsorted(keys, row.slots)] = np.arange(len(row.slots))
        own = np.arange(len(row.slots) - row.new, len(row.slots), dtype=np.int32)
        parts.append(own[:, None] - depth)
    back = np.concatenate(parts)
    return _Block(first + np.arange(len(back)), keys, back)


def _attend(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    *,
    tree_plan: _Plan,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Any, None]:
    unknown = {name for name, value in options.items() if value is not None} - _HARMLESS
    if unknown or attention_mask is not None or not getattr(module, "is_causal", True):
        raise NotImplementedError(f"attention that is not plainly causal: {sorted(unknown)}")
    query, key, value = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    if tree_plan.cache:
        key, value = tree_plan.cache.updated(module.layer_idx, tree_plan.new, key, value)
    parts = []
    for queries, keys, mask in tree_plan.stacks(sliding_window, query.dtype):
        taken = _taken(query, queries), _taken(key, keys), _taken(value, keys)
        mixed = _mixed(*taken, mask, scaling or query.shape[-1] ** -0.5)
        parts.append(mixed.transpose(1, 2).flatten(0, 1))
    return torch.cat(parts).index_select(0, tree_plan.order)[None], None


def _mixed(query: Any, key: Any, value: Any, mask: Any, scaling: float) -> Any:
    """On a CPU, the fused kernel is two or three times slower for small blocks."""
    blocks, heads, height, _ = query.shape
    shared = key.shape[1]
    if query.device.type == "cpu" and heads * mask.numel() < _SMALL_SCORES:
        scores = (query * scaling).reshape(blocks, shared, -1, query.shape[-1]) @ key.mT
        weights = (scores.view(blocks, heads, height, -1) + mask).softmax(-1)
        return (weights.view_as(scores) @ value).view(blocks, heads, height, -1)
    key, value = (x.repeat_interleave(heads // shared, 1) for x in (key, value))
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scaling)


def _taken(states: Any, places: Any) -> Any:
    return states.index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)
