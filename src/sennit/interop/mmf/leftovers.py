"""Names the keys of an MMF config that nothing has read."""

import re
from collections import defaultdict

from sennit.errors import note, quote, warn
from sennit.interop.mmf.config import MmfConfig

_WITHOUT_EFFECT = re.compile(
    r"""config | config_version | config_override | run_type | start_rank | device_id
    | env\.(?!user_dir).* | (distributed|trainer|multitasking)\..*
    | evaluation\.(use_cpu|predict|predict_file_format|reporter\..*)
    | optimizer\.(allow_unused_parameters|enable_state_sharding)
    | checkpoint\.(resume|resume_best|resume_pretrained|zoo_config_override|save_git_details|reset\..*
                  |pretrained_state_mapping\..*)
    | training\.(trainer|experiment_name|logger_level|log_format|log_detailed_config|should_not_log|colored_logs
                |tensorboard|wandb\..*|cudnn_benchmark|num_workers|fast_read|pin_memory|persistent_workers|device
                |local_rank|verbose_dump|find_unused_parameters|evaluate_metrics|detect_anomaly|exit_on_nan_losses
                |clip_norm_mode|pretrained_mapping\..*|dataset_size_proportional_sampling)
    | model_config\.\w+\.(
        (text_encoder\.params\.)?output_(attentions|hidden_states) | model_data_dir | text_hidden_size | output_dim
        | modal_encoder\.params\.(model_data_dir|out_dim|zero_init_residual) | (v_)?initializer_range | num_labels
        | hard_cap_seq_len | cut_first | text_only | pooling_method | visualization | objective | num_negative
        | bi_attention_type | bi_intermediate_size | visual_embedding_dim | special_visual_initialize )
    | dataset_config\.\w+\.(
        depth_first | fast_read | zoo_requirements | return_features_info | max_features
        | (two_sentence|false_caption)_probability
        | processors\.(bbox|context|ocr_token|image|transformer_bbox)_processor\..*
        | processors\.masked_region_processor\.(type|params\.mask_probability)
        | processors\.text_processor\.params\.(max_length|vocab\..*|preprocessor\..*) )""",
    re.VERBOSE,
)
"""Logging, devices and files, and keys that MMF itself does not read for these models."""
_ONLY_FOR_TRAINING = re.compile(r"(_file|_multiplier|_prob|zerobias|biasfill|_init(ialize)?|freeze_\w+|num_segments)$")
_ADVICE = {
    r"env\.user_dir": "your own code for MMF is not read. Write it again as a plugin.",
    r"optimizer\.params\.weight_decay": "MMF itself decays these models by 0.01, and so does this config.",
    r"checkpoint\.resume_(file|zoo)": "import that checkpoint too, and name the result as model.init_from.",
    r".*\.(weights|bias)_file": "the fc7 layer starts from random weights, unless model.init_from has them.",
    r"scheduler\..*|training\.(lr_steps|lr_ratio|use_warmup|warmup_.*)": "the rate is constant. Choose a `schedule`.",
    r".*\.mask_region_probability": "sennit blanks every region that it masks.",
    r".*\.false_caption": "set the text field's mismatch_rate, which also trains matching.",
}


def report_leftovers(config: MmfConfig, only_model: bool = False) -> list[str]:
    """Warns of each key that may change the result, lists the others by section, and returns all of them."""
    left = config.unread()
    if only_model:
        left = [key for key in left if key.startswith(f"model_config.{config.model}.")]
        left = [key for key in left if not _ONLY_FOR_TRAINING.search(key)]
    harmless: dict[str, list[str]] = defaultdict(list)
    for key in left:
        if _is_harmless(config, key):
            section, _, name = key.rpartition(".")
            harmless[section].append(name)
        else:
            advice = next((text for pattern, text in _ADVICE.items() if re.fullmatch(pattern, key)), None)
            message = f"{key} is {quote(config.peek(key))}, and is left behind."
            warn("mmf-left-behind", message, advice or "check whether your result depends on it.", config.place)
    if harmless and not only_model:
        lines = "".join(f"\n  {section or 'top level'}: {', '.join(names)}" for section, names in harmless.items())
        note("mmf-left-behind", f"these keys do not change what is trained, and are left behind:{lines}")
    return left


def _is_harmless(config: MmfConfig, key: str) -> bool:
    """A key is, too, if it belongs to a model or a data set that is not used, or leaves a known option off."""
    section, name, *_ = (*key.split("."), "")
    is_foreign = section in ("model_config", "dataset_config") and name not in (config.model, *config.datasets)
    return is_foreign or config.peek(key) in (None, False, "", []) or bool(_WITHOUT_EFFECT.fullmatch(key))
