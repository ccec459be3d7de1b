"""A Llama of the same sizes, for a family whose code is in its own repo and so cannot be built."""

import math
from collections import Counter

from toolkit._architecture.families import read_layers
from toolkit._architecture.layers import tally
from toolkit._base.json import JsonObject

_LLAMA_LIKE = ("baichuan", "chatglm", "internlm2", "internlm3", "minicpm", "qwen")
_SAME_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_CHATGLM_KEYS = {
    "padded_vocab_size": "vocab_size",
    "ffn_hidden_size": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "multi_query_group_num": "num_key_value_heads",
}


def nearest_llama(values: JsonObject) -> JsonObject | None:
    """None unless the two have the same number of parameters, to within biases and norms."""
    kind = values["model_type"]
    if kind not in _LLAMA_LIKE:
        return None
    llama: JsonObject = {
        "model_type": "llama",
        "tie_word_embeddings": values.get("tie_word_embeddings", kind == "minicpm"),
    }
    names = {name: name for name in (*_SAME_KEYS, "num_key_value_heads")} | _CHATGLM_KEYS
    llama |= {ours: values[theirs] for theirs, ours in names.items() if theirs in values}
    if kind == "qwen" and "intermediate_size" in llama:
        llama["intermediate_size"] //= 2  # it counts the gate's and the input's together
    own, nearest = (tally(read_layers(config), Counter([1]), pairs="dense").parameters for config in (values, llama))
    return llama if math.isclose(own, nearest, rel_tol=0.002) else None
