"""Small configs of many architectures."""

from __future__ import annotations

from typing import Any

_COMMON = {"vocab_size": 512, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
_DECODER = {
    **_COMMON,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_GROUPED = {**_DECODER, "num_key_value_heads": 2}
_TWO_STACKS = {
    **_COMMON,
    "d_model": 64,
    "decoder_start_token_id": 2,
    **{f"{stack}_layers": 2 for stack in ("encoder", "decoder")},
    **{f"{stack}_ffn_dim": 128 for stack in ("encoder", "decoder")},
    **{f"{stack}_attention_heads": 4 for stack in ("encoder", "decoder")},
}
_TOWER = {**_DECODER, "image_size": 32, "patch_size": 8}

GENERATING: dict[str, dict[str, Any]] = {
    "llama": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": 16},
    "qwen3": {**_GROUPED, "head_dim": 16},
    "gemma2": {**_GROUPED, "head_dim": 16},
    "phi3": _GROUPED,
    "mixtral": {**_GROUPED, "num_local_experts": 4},
    "gpt2": {**_COMMON, "n_embd": 64, "n_layer": 2, "n_head": 4},
    "gpt_neox": _DECODER,
    "opt": {**_DECODER, "ffn_dim": 128, "word_embed_proj_dim": 64},
    "bloom": {**_COMMON, "hidden_size": 64, "n_layer": 2, "n_head": 4},
    "falcon": _DECODER,
    "t5": {
        **_COMMON,
        "d_model": 64,
        "d_ff": 128,
        "d_kv": 16,
        "num_layers": 2,
        "decoder_start_token_id": 1,
    },
    "bart": _TWO_STACKS,
    "whisper": {**_TWO_STACKS, "max_source_positions": 50, "begin_suppress_tokens": None},
    "llava": {
        "text_config": {"model_type": "llama", **_GROUPED},
        "vision_config": {"model_type": "clip_vision_model", **_TOWER},
        "image_token_index": 500,
        "image_seq_length": 16,
    },
}
ENCODERS: dict[str, dict[str, Any]] = {
    "bert": _DECODER,
    "roberta": _DECODER,
    "vit": _TOWER,
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
}
CASES = [
    *((name, mode) for name in GENERATING for mode in ("inference", "generate", "train")),
    *((name, mode) for name in ENCODERS for mode in ("inference", "train")),
]


def small_config(name: str, **changes: Any) -> Any:
    import copy

    from transformers import AutoConfig

    return AutoConfig.for_model(name, **copy.deepcopy({**(GENERATING | ENCODERS)[name], **changes}))


# Real widths with two layers, so that tensors outweigh the libraries' workspaces.
_WIDE = {
    **_COMMON,
    "vocab_size": 16000,
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
}
_WIDE_GROUPED = {**_WIDE, "num_key_value_heads": 4}
_WIDE_STACKS = {**_TWO_STACKS, "vocab_size": 16000, "d_model": 768} | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in (("ffn_dim", 3072), ("attention_heads", 12))
}
_EXPERTS = {"moe_intermediate_size": 512, "num_experts": 16, "num_experts_per_tok": 4}
_TWO_LAYERS = {"num_hidden_layers": 2}

WIDE_GENERATING: dict[str, dict[str, Any]] = {
    "llama": _WIDE_GROUPED,
    "mistral": {**_WIDE_GROUPED, "sliding_window": 128},
    "qwen2": _WIDE_GROUPED,
    "qwen3": {**_WIDE_GROUPED, "head_dim": 128},
    "gemma2": {**_WIDE_GROUPED, "head_dim": 256, "sliding_window": 128},
    "phi3": _WIDE,
    "gpt2": {**_COMMON, "n_layer": 2},
    "gpt_neox": _WIDE,
    "opt": {**_COMMON, **_TWO_LAYERS},
    "bloom": {**_WIDE, "n_layer": 2, "n_head": 16},
    "falcon": _WIDE,
    "mixtral": {**_WIDE_GROUPED, "num_local_experts": 8},
    "qwen3_moe": {**_WIDE_GROUPED, **_EXPERTS},
    "t5": {"num_layers": 2, "decoder_start_token_id": 0},
    "bart": _WIDE_STACKS,
    "whisper": {**_WIDE_STACKS, "begin_suppress_tokens": None},
}
WIDE_ENCODERS: dict[str, dict[str, Any]] = {
    "bert": _TWO_LAYERS,
    "roberta": _TWO_LAYERS,
    "distilbert": {"n_layers": 2},
    "deberta-v2": _WIDE,
    "vit": _TWO_LAYERS,
    "dinov2": _TWO_LAYERS,
    "swin": {"depths": [2, 2, 2, 2]},
    "resnet": {"depths": [1, 1, 1, 1]},
    "convnext": {"depths": [1, 1, 1, 1]},
    "mobilenet_v2": {},
    "wav2vec2": _TWO_LAYERS,
    "audio-spectrogram-transformer": _TWO_LAYERS,
}


def wide_config(name: str) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(name, **(WIDE_GENERATING | WIDE_ENCODERS)[name])
