"""Shrinks the default config of any transformers architecture, by the names of its keys.

Windows, chunks and top-k sizes become shorter than the test's rows, so a route that loses them gives another loss.
"""

import re

import transformers

LAYERS = 4
WINDOW = 8
_LAYER_COUNTS = r"(num_hidden_|num_|n_|(num_)?(en|de)coder_|decoder_num_|num_global_|conf_num_hidden_)?layers|n_layer"
_SIZES = {
    r"(.*_)?(sliding_window(_size)?|attention_window(_size)?|keep_window_size|local_attention)": WINDOW,
    r"attention_chunk_size|index_topk|indexer_budget|(local|lsh)_attn_chunk_length|floor_scale": WINDOW,
    r"(mamba_)?chunk_size|index_block_size|max_inference_chunksize": WINDOW,
    r"index_topk_blocks|index_num_(local|sink)_tokens|num_experts_per_tok(en)?|moe_(top)?_?k|top_k_experts": 2,
    r"(n_routed|num(_local)?|moe_num)_experts|zero_expert_num": 4,
    r"n_group|topk_group|num_expert_group|(mamba_)?n_groups|first_k_dense_replace|attn_layer_offset": 1,
    r"attn_layer_period|max_window_layers|(resampler|aligner_num_add)_(depth|layers)|num_self_attends_per_block": 2,
    r"num_kv_shared_layers|num_nextn_predict_layers|n_layers_mtp": 0,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size)|d_ff|dff|dim_ff|d_inner|mlp_dim|feed_forward_size": 64,
    r"moe_hidden_size|share_expert_dim|hidden_dim": 64,
    r"(q|kv|o)_lora_rank|hc_lowrank|(mamba_)?d_state|(ssm_)?state_size|(time_step|mamba_dt|laurel)_rank": 16,
    r"entity_vocab_size|ngram_vocab_size_base|encoder_hash_byte_group_vocab|num_hash_buckets": 512,
}
_WIDTHS = (
    r"((out|text|vision|decoder|encoder|image_text|projector|pooler|cross_attention|backbone)_)?hidden_size|d_model"
    r"|n_embd|dim|emb_dim|embed_dim|embedding_(size|dim)|(in|out)put_embedding_size|word_embed_proj_dim|lru_width"
    r"|projection_(dim|hidden_size)|vision_output_dim|projector_(in|out)put_dim|d_latents|attention_hidden_size|patch_embed_hidden_size"
)
_HEADS = r"(num_|n_|(en|de)coder_|swa_num_|num_(en|de)coder_|num_sliding_)?(attention_)?heads|n_head"
_KEY_HEADS = r"(swa_)?num_(key_value|kv)_heads|num_query_groups"
_HEAD_WIDTHS = r"(swa_|global_|attention_)?head_dim|d_kv|d_head|kv_channels|attention_head_size|rotary_dim"
_DERIVED = r"qk_head_dim|transformers_version|model_type|_name_or_path|id2label|label2id|per_layer_config"
_NOISE = r".*(dropout|pdrop|drop_path|layerdrop|jitter|aux_loss_coef|z_loss_coef).*"

RECIPES = [
    {"width": 64, "heads": 4, "head_width": 16},
    {"width": 256, "heads": 2, "head_width": None},  # For positions that are laid out over 128 dimensions.
    {"width": 128, "heads": 2, "head_width": None, "stated": False},
]
"""They are tried in turn. Without `stated`, lists that have a value for each layer are left to the config."""
VISION = {
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma4": {"vision_config": {}},
    "idefics3": {"vision_config": {"image_size": 128}},
    "llama4": {"vision_config": {"image_size": 56}},
    "mllama": {"vision_config": {"image_size": 56}},
    "llava_onevision": {
        "vision_config": {"image_size": 56, "patch_size": 14},
        "image_grid_pinpoints": [[56, 112], [112, 56]],
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
}
"""What some default configs need before they take an image."""


def small_config(model_type, tokens, width, heads, head_width, stated=True):
    """`tokens` has values to take wherever their keys occur, such as the vocabulary's size and the special ids."""
    default = transformers.AutoConfig.for_model(model_type, **VISION.get(model_type, {}))
    values = _shrunk(default, tokens, width, heads, head_width, stated)
    start = {"decoder_start_token_id": tokens["decoder_start_token_id"]} if default.is_encoder_decoder else {}
    return type(default)(**values | start, id2label={0: "a", 1: "b"})


def _shrunk(config, tokens, width, heads, head_width, stated):
    values = {key: value for key, value in config.to_dict().items() if not re.fullmatch(_DERIVED, key)}
    counts = {value for key, value in values.items() if re.fullmatch(f"{_LAYER_COUNTS}|depth", key)}
    sizes = _SIZES | {_WIDTHS: width, _HEADS: heads, _KEY_HEADS: heads // 2, f"{_LAYER_COUNTS}|depth": LAYERS}
    if head_width and "qk_rope_head_dim" not in values:
        sizes[_HEAD_WIDTHS] = head_width
    if values.get("num_key_value_heads") == values.get("num_attention_heads"):
        sizes[_KEY_HEADS] = heads
    small = {}
    for key, value in values.items():
        part = getattr(config, key, None) if key in config.sub_configs else None
        size = next((size for pattern, size in sizes.items() if re.fullmatch(pattern, key)), None)
        if isinstance(part, transformers.PreTrainedConfig):
            small[key] = _shrunk(part, tokens, width, heads, head_width, stated) | {"model_type": part.model_type}
        elif key in tokens:
            small[key] = tokens[key]
        elif type(value) is int and key.endswith(("_token_id", "_token_index")):
            small[key] = min(value, tokens["vocab_size"] - 1)
        elif key in ("vocab_size_per_layer_input", "unpadded_vocab_size", "decoder_vocab_size") and value:
            small[key] = tokens["vocab_size"]
        elif type(value) is float and re.fullmatch(_NOISE, key):
            small[key] = 0.0
        elif type(value) is int and size is not None:
            small[key] = min(value, size) if re.fullmatch(f"{_LAYER_COUNTS}|depth", key) or size < 3 else size
        elif isinstance(value, list) and len(value) > LAYERS and len(value) in counts and "aspect" not in key:
            small |= {key: _for_few_layers(value)} if stated else {}
        elif isinstance(value, list) and re.search("layer|_indexes|_indices", key) and _are_numbers(value):
            small[key] = sorted({layer % LAYERS if layer > 0 else layer for layer in value[:2]})
        else:
            small[key] = value
    return _consistent(small, config, width, heads)


def _are_numbers(values):
    return all(type(value) is int for value in values)


def _for_few_layers(values):
    """Keeps the first and the last layer, and one of each other type."""
    kinds = [value for at, value in enumerate(values) if value not in values[:at]]
    return [*(kinds * LAYERS)[: LAYERS - 1], values[-1]]


def _consistent(small, config, width, heads):
    """Fills in what a default config leaves open, and mends the sizes that must agree with others."""
    open_values = {
        "head_dim": width // heads,
        "num_key_value_heads": heads,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "attn_layer_indices": [1],
        "vocabulary_map": {"<image>": 5},
    }
    small |= {key: value for key, value in open_values.items() if key in small and small[key] is None}
    if small.get("layer_types") is None and "layer_types" in small and "conv_L_cache" in small:
        small["layer_types"] = ["conv", "full_attention"] * (LAYERS // 2)
    if small.get("languages"):
        small["default_language"] = small["languages"][0]
    if "window_size" in small and "patch_size" not in small and type(small["window_size"]) is int:
        small["window_size"] = WINDOW
    for heads, head_width in (("mamba_n_heads", "mamba_d_head"), ("mamba_num_heads", "mamba_head_dim")):
        if heads in small:
            inner = small.get("mamba_expand", small.get("expand", 2)) * small["hidden_size"]
            small |= {heads: 4, head_width: inner // 4} | ({"mamba_d_ssm": inner} if "mamba_d_ssm" in small else {})
    if "pixel_shuffle_ratio" in small:
        small["intermediate_size"] = int(width / small["pixel_shuffle_ratio"] ** 2)
    if "intermediate_layers_indices" in small:
        small["vision_output_dim"] = width * (1 + len(small["intermediate_layers_indices"]))
    if "index_kpool" in small:
        small["index_kpool"] = 2
    if config.model_type.startswith("zamba"):
        small = {
            key: value for key, value in small.items() if not re.search("head_?dim|kv_chan|_ids$|attention_hidden", key)
        }
        small["layers_block_type"] = ["mamba", "hybrid"] * (LAYERS // 2)
    if config.model_type == "mamba2":
        small["head_dim"] = small["expand"] * small["hidden_size"] // small["num_heads"]
    for key in ("linear_num_key_heads", "linear_num_value_heads", "linear_num_heads", "index_n_heads"):
        small |= {key: 2} if key in small else {}
    for key in ("linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"):
        small |= {key: 16} if key in small else {}
    return small
