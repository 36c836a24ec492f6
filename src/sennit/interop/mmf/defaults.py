"""The values that MMF's own files give a config, as far as they decide anything that is imported."""

from typing import Any

Node = dict[str, Any]

GLOBAL: Node = {
    "training": {
        "max_updates": 22_000,
        "batch_size": 512,
        "update_frequency": 1,
        "log_interval": 100,
        "checkpoint_interval": 1000,
        "evaluation_interval": 1000,
        "early_stop": {"patience": 4000, "criteria": "total_loss", "minimize": True},
    },
    "env": {"data_dir": "${oc.env:MMF_DATA_DIR,~/.cache/torch/mmf/data}"},
}

BERT_BASE: Node = {
    "vocab_size": 30_522,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
}

_ANY_MODEL: Node = {"bert_model_name": "bert-base-uncased", "training_head_type": "pretraining"}
MODELS: dict[str, Node] = {
    "visual_bert": _ANY_MODEL | BERT_BASE | {"visual_embedding_dim": 2048},
    "vilbert": _ANY_MODEL
    | BERT_BASE
    | {"v_feature_size": 2048, "v_target_size": 1601, "v_hidden_size": 1024, "v_intermediate_size": 1024}
    | {"v_num_hidden_layers": 6, "v_num_attention_heads": 8, "bi_hidden_size": 1024, "bi_num_attention_heads": 8}
    | {"v_biattention_id": list(range(6)), "t_biattention_id": list(range(6, 12)), "fusion_method": "mul"},
    "mmbt": _ANY_MODEL
    | {
        "modal_hidden_size": 2048,
        "modal_encoder": {"type": "resnet152", "params": {"pretrained": True, "num_output_features": 1}},
        "text_encoder": {
            "type": "transformer",
            "params": {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12},
        },
    },
}


def _by_split(pattern: str, train: str = "", val: str = "", test: str = "") -> Node:
    return {"train": [pattern.format(train)], "val": [pattern.format(val)], "test": [pattern.format(test)]}


def _bert_text(kind: str, **more: float) -> Node:
    tokenizer = {"type": "bert-base-uncased", "params": {"do_lower_case": True}}
    return {"type": kind, "params": {"tokenizer_config": tokenizer, "max_seq_length": 128, **more}}


_HATEFUL_MEMES_TRANSFORMS = [
    {"type": "Resize", "params": {"size": [256, 256]}},
    {"type": "CenterCrop", "params": {"size": [224, 224]}},
    "ToTensor",
    {
        "type": "Normalize",
        "params": {"mean": [0.46777044, 0.44531429, 0.40661017], "std": [0.12221994, 0.12145835, 0.14380469]},
    },
]
ANY_DATASET: Node = {"data_dir": "${env.data_dir}/datasets", "max_features": 100}
_COCO_FEATURES = _by_split("coco/defaults/features/{}.lmdb", "trainval2014", "trainval2014", "test2015")
DATASETS: dict[str, Node] = {
    "hateful_memes": {
        "images": _by_split("hateful_memes/defaults/images"),
        "features": _by_split("hateful_memes/defaults/features/detectron.lmdb"),
        "annotations": _by_split("hateful_memes/defaults/annotations/{}.jsonl", "train", "dev_unseen", "test_unseen"),
        "processors": {"image_processor": {"params": {"transforms": _HATEFUL_MEMES_TRANSFORMS}}},
    },
    "vqa2": {
        "features": _COCO_FEATURES,
        "annotations": _by_split("vqa2/defaults/annotations/imdb_{}.npy", "train2014", "val2014", "test2015"),
        "processors": {"answer_processor": {"params": {"vocab_file": "vqa2/defaults/extras/vocabs/answers_vqa.txt"}}},
    },
    "masked_coco": {
        "features": _COCO_FEATURES,
        "annotations": _by_split("coco/defaults/annotations/imdb_karpathy_{}_by_image.npy", "train", "val", "test"),
        "processors": {"masked_token_processor": _bert_text("masked_token", mask_probability=0.15)},
    },
}

_FC7: Node = {"type": "finetune_faster_rcnn_fpn_fc7", "params": {"in_dim": 2048}}
INCLUDED: dict[str, Node] = {
    **{
        f"configs/models/{model}/{name}.yaml": {"model_config": {model: {}}}
        for model in MODELS
        for name in ("defaults", "pretrain")
    },
    **{
        f"configs/models/{model}/classification.yaml": {
            "model_config": {model: {"training_head_type": "classification"}}
        }
        for model in MODELS
    },
    "configs/models/mmbt/with_features.yaml": {
        "model_config": {"mmbt": {"direct_features_input": True, "modal_encoder": _FC7}}
    },
    "configs/datasets/hateful_memes/defaults.yaml": {"dataset_config": {"hateful_memes": {}}},
    "configs/datasets/hateful_memes/with_features.yaml": {
        "dataset_config": {"hateful_memes": {"use_images": False, "use_features": True}}
    },
    "configs/datasets/hateful_memes/bert.yaml": {
        "dataset_config": {"hateful_memes": {"processors": {"text_processor": _bert_text("bert_tokenizer")}}}
    },
}
"""The files of MMF's package that experiments include, for when its folder is not at hand."""
