"""The longest sequence that a model can read, where a table of positions sets one.

Rotary and relative positions are computed for any length, so `max_position_embeddings` is no limit for those models.
"""

from toolkit._architecture.families import FAMILIES
from toolkit._architecture.values import Config, Values

# These count positions from one past the padding token's id, so the first rows of their table are of no use.
_AFTER_PADDING = {"camembert", "data2vec-text", "longformer", "mpnet", "roberta", "xlm-roberta", "xlm-roberta-xl"}

_KEY_OF_LIMIT = {
    **dict.fromkeys(["codegen", "ctrl", "gpt2", "gpt_bigcode", "gptj", "openai-gpt"], "n_positions"),
    **dict.fromkeys(["albert", "bert", "big_bird", "distilbert", "electra", "ernie"], "max_position_embeddings"),
    **dict.fromkeys(["bart", "biogpt", "gpt_neo", "marian", "mbart", "opt", "pegasus"], "max_position_embeddings"),
    **dict.fromkeys(["clip_text_model", "siglip_text_model", *_AFTER_PADDING], "max_position_embeddings"),
    "whisper": "max_target_positions",
}


def beyond_positions(values: Values, length: int) -> str | None:
    """A sentence that says so, if `length` tokens are more than the config's model has positions for."""
    model_type = values.get("model_type")
    if model_type not in _KEY_OF_LIMIT or values.get("position_embedding_type") not in (None, "absolute"):
        return None
    key = _KEY_OF_LIMIT[model_type]
    config = FAMILIES[model_type].config(values) if model_type in FAMILIES else Config(values, {}, {})
    if config.get(key) is None:
        return None
    limit = config.size(key)
    if model_type in _AFTER_PADDING:
        limit -= config.size("pad_token_id", 1, least=-1) + 1
    if length <= limit:
        return None
    return (
        f"seq_len is {length:,}, but this {model_type} has positions for only {limit:,} tokens "
        f"({key} is {config.size(key):,}); pass a seq_len of at most {limit}"
    )
