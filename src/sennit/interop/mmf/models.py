"""Turns MMF's `model_config` into the settings under which sennit's model computes the same."""

from dataclasses import dataclass, field
from typing import Literal

from sennit.errors import quote
from sennit.interop.mmf.config import MmfConfig
from sennit.interop.mmf.defaults import BERT_BASE, Node

Head = Literal["classification", "nlvr2", "pretraining"]

_UNIMPLEMENTED = ("bypass_transformer", "dynamic_attention", "task_specific_tokens", "in_batch_pairs", "fast_mode")
_ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_new", "relu": "relu", "swish": "silu", "silu": "silu"}
_GRIDS = {1: (1, 1), 2: (2, 1), 3: (3, 1), 4: (2, 2), 5: (5, 1), 6: (3, 2), 7: (7, 1), 8: (4, 2), 9: (3, 3)}
"""By `num_output_features`, the cells down and across."""
_RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "resnext50_32x4d", "resnext101_32x8d")
_FC7 = "finetune_faster_rcnn_fpn_fc7"


@dataclass
class ModelPlan:
    """Holds a model's settings, and what it asks of its data."""

    head: Head
    text_model: str
    """As MMF's config names it."""
    bert: Node
    """The keys of the BERT's config that MMF's replaces."""
    settings: Node = field(default_factory=dict)
    """For sennit's `model`, without the encoders."""
    regions: Node | None = None
    """Settings for the regions field, or None for a model on raw images."""
    image_encoder: Node | None = None
    is_text_frozen: bool = False

    def fit_to(self, config: MmfConfig, bert: Node) -> None:
        """MMF builds its own layers in the style of the BERT, of which this is the whole config."""
        for key, supported in (("model_type", "bert"), ("position_embedding_type", "absolute"), ("is_decoder", False)):
            if bert.get(key, supported) != supported:
                raise config.unsupported(f"the text model's {key}", f"is {quote(bert[key])}", "import a plain BERT.")
        if bert["hidden_act"] not in _ACTIVATIONS:
            raise config.unsupported("hidden_act", f"is {quote(bert['hidden_act'])}", "use gelu, relu or swish.")
        self.settings["norm_eps"] = bert["layer_norm_eps"]
        if bert["hidden_act"] != "gelu":
            self.settings["activation"] = _ACTIVATIONS[bert["hidden_act"]]
        if self.head == "pretraining":
            self.settings["head_width"] = 0
        else:
            pooled = self.settings.get("co_attention_width") or bert["hidden_size"]
            self.settings["head_width"] = pooled * (2 if self.head == "nlvr2" else 1)


def plan_model(config: MmfConfig) -> ModelPlan:
    at = f"model_config.{config.model}"
    config.get(f"{at}.model")
    for key in _UNIMPLEMENTED:
        if config.get(f"{at}.{key}"):
            raise config.unsupported(f"{at}.{key}", "is on", "keep this model in MMF, or train it again without that.")
    plan = {"visual_bert": _visual_bert, "vilbert": _vilbert, "mmbt": _mmbt}[config.model](config, at)
    plan.settings = {"type": config.model, "normalize_features": False} | plan.settings
    return plan


def _with_own_bert(config: MmfConfig, at: str, heads: list[str]) -> ModelPlan:
    """VisualBERT and ViLBERT take the BERT's sizes from their own section, whatever BERT is named."""
    config.one_of(f"{at}.embedding_strategy", ["plain"])
    bert = {key: config.get(f"{at}.{key}", default) for key, default in BERT_BASE.items()}
    bert["position_embedding_type"] = config.get(f"{at}.position_embedding_type", "absolute")
    name = str(config.get(f"{at}.bert_model_name", "bert-base-uncased"))
    plan = ModelPlan(config.one_of(f"{at}.training_head_type", heads), name, bert)
    plan.is_text_frozen = bool(config.get(f"{at}.freeze_base"))
    return plan


def _visual_bert(config: MmfConfig, at: str) -> ModelPlan:
    plan = _with_own_bert(config, at, ["classification", "nlvr2", "pretraining"])
    strategy = config.one_of(f"{at}.pooler_strategy", ["default", "vqa"])
    is_vqa = strategy == "vqa" and plan.head != "pretraining"
    plan.settings = {"pooler": "vqa" if is_vqa else "tanh", "visual_segment": 0}
    if plan.head == "nlvr2":
        plan.settings["pass_per_image"] = True
    config.settle(f"{at}.special_visual_initialize", True)
    plan.regions = {"width": config.number(f"{at}.visual_embedding_dim")}
    return plan


def _vilbert(config: MmfConfig, at: str) -> ModelPlan:
    plan = _with_own_bert(config, at, ["classification", "pretraining"])
    config.one_of(f"{at}.v_hidden_act", [plan.bert["hidden_act"]], "gelu")
    config.one_of(f"{at}.layer_norm_eps", [1e-12])  # Its visual layers have this, whatever the config says.
    for key in ("fixed_t_layer", "fixed_v_layer"):
        config.one_of(f"{at}.{key}", [0])
    layers = zip(config.get(f"{at}.t_biattention_id"), config.get(f"{at}.v_biattention_id"), strict=False)
    plan.settings = {
        "mean_region": False,
        "fusion": config.one_of(f"{at}.fusion_method", ["mul", "sum"]),
        "visual_width": config.number(f"{at}.v_hidden_size"),
        "visual_heads": config.number(f"{at}.v_num_attention_heads"),
        "visual_hidden": config.number(f"{at}.v_intermediate_size"),
        "visual_layers": config.number(f"{at}.v_num_hidden_layers"),
        "co_attention": list(map(list, layers)) if config.get(f"{at}.with_coattention", True) else [],
        "co_attention_width": config.number(f"{at}.bi_hidden_size"),
        "co_attention_heads": config.number(f"{at}.bi_num_attention_heads"),
    }
    plan.regions = {"width": config.number(f"{at}.v_feature_size")}
    classes = config.number(f"{at}.v_target_size")
    if plan.head == "pretraining":
        plan.settings["tie_words"], plan.regions["classes"] = False, classes
    config.settle(f"{at}.visual_target", 0 if plan.head == "pretraining" else config.peek(f"{at}.visual_target"))
    for key in ("v_attention_probs_dropout_prob", "v_hidden_dropout_prob"):
        config.settle(f"{at}.{key}", plan.bert["hidden_dropout_prob"])
    return plan


def _mmbt(config: MmfConfig, at: str) -> ModelPlan:
    for key, supported in (
        ("use_modal_start_token", True),
        ("use_modal_end_token", True),
        ("fused_feature_only", False),
    ):
        config.one_of(f"{at}.{key}", [supported])
    config.one_of(f"{at}.text_encoder.type", ["transformer"])
    text = f"{at}.text_encoder.params"
    name = config.get(f"{text}.bert_model_name", config.get(f"{at}.bert_model_name"))
    bert = {
        key: value
        for key in (*BERT_BASE, "position_embedding_type")
        if (value := config.get(f"{text}.{key}")) is not None
    }
    config.settle(f"{text}.num_segments", 2)
    plan = ModelPlan(config.one_of(f"{at}.training_head_type", ["classification"]), str(name), bert)
    plan.settings = {"pooler": "tanh", "image_segment": 1}
    is_frozen = config.get(f"{at}.freeze_complete_base")
    plan.is_text_frozen = bool(config.get(f"{at}.freeze_text", False) or is_frozen)
    width, encoder = config.number(f"{at}.modal_hidden_size"), f"{at}.modal_encoder"
    if not config.get(f"{at}.direct_features_input"):
        plan.image_encoder = _resnet(config, encoder)
        if config.get(f"{at}.freeze_modal") or is_frozen:
            plan.image_encoder["frozen"] = True
        return plan
    config.settle(f"{at}.freeze_modal", False)
    if config.one_of(f"{encoder}.type", [_FC7, "default", "identity"]) == _FC7:
        plan.settings["fc7_width"] = width
    for key in ("pretrained", "pool_type", "num_output_features"):  # They are left over from the default encoder.
        config.get(f"{encoder}.params.{key}")
    plan.regions = {"width": config.number(f"{encoder}.params.in_dim", width), "padding": "attended"}
    return plan


def _resnet(config: MmfConfig, at: str) -> Node:
    is_152 = config.one_of(f"{at}.type", ["resnet152", "torchvision_resnet"]) == "resnet152"
    name = "resnet152" if is_152 else config.one_of(f"{at}.params.name", _RESNETS, "resnet50")
    tokens = config.one_of(f"{at}.params.num_output_features", [*_GRIDS, -1])
    if (use_avgpool := config.get(f"{at}.params.use_avgpool")) is False:
        raise config.unsupported(f"{at}.params.use_avgpool", "is false", "pool the ResNet's map into tokens.")
    # None stands for the whole map, whose size follows from that of the images.
    encoder: Node = {"name": f"{name}.tv_in1k", "grid": _GRIDS.get(1 if use_avgpool else tokens)}
    if config.get(f"{at}.params.pool_type", "avg") != "avg" and not use_avgpool:
        encoder["grid_pooling"] = "max"
    return encoder | ({} if config.get(f"{at}.params.pretrained", True) else {"pretrained": False})
