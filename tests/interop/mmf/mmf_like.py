"""Writes models in MMF's layout at any size, with plain functions that compute what MMF would."""

import json
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import yaml

from tests.helpers import merged, write_rows

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "blue", "cat", "dog", "on", "a", "mat"]
TEXTS = ["red cat", "a blue dog on a red mat on a cat", "mat", "", "dog on dog"]
WIDTH, FEATURES, MOST_REGIONS, LENGTH = 12, 10, 4, 8
BERT = {"hidden_size": WIDTH, "num_hidden_layers": 3, "num_attention_heads": 3, "intermediate_size": 7}
VILBERT = {
    "v_feature_size": FEATURES,
    "v_hidden_size": 8,
    "v_num_hidden_layers": 3,
    "v_num_attention_heads": 2,
    "v_intermediate_size": 5,
    "bi_hidden_size": 6,
    "bi_num_attention_heads": 3,
    "t_biattention_id": [0, 2, 3],
    "v_biattention_id": [1, 1, 2],
}
MMBT = {
    "direct_features_input": True,
    "modal_hidden_size": 9,
    "modal_encoder": {"type": "finetune_faster_rcnn_fpn_fc7", "params": {"in_dim": FEATURES}},
    "text_encoder": {"params": BERT},
}
SECTIONS = {"visual_bert": BERT | {"visual_embedding_dim": FEATURES}, "vilbert": BERT | VILBERT, "mmbt": MMBT}
ACTIVATIONS = {"gelu": F.gelu, "relu": F.relu, "swish": F.silu, "gelu_new": lambda x: F.gelu(x, approximate="tanh")}


class Model:
    """Draws each weight when the computation first asks for it. It runs one row at a time, with no padding."""

    def __init__(self, kind, options):
        self.kind, self.options, self.weights = kind, options, {}
        self.bert = options["text_encoder"]["params"] if kind == "mmbt" else options
        self.activation = ACTIVATIONS[self.bert.get("hidden_act", "gelu")]
        self.random = torch.Generator().manual_seed(0)

    def weight(self, name, *shape):
        if f"model.{name}" not in self.weights:
            self.weights[f"model.{name}"] = 0.4 * torch.randn(shape, generator=self.random)
        return self.weights[f"model.{name}"]

    def linear(self, name, x, width):
        return F.linear(x, self.weight(f"{name}.weight", width, x.shape[-1]), self.weight(f"{name}.bias", width))

    def norm(self, name, x):
        weight, bias = (self.weight(f"{name}.{part}", x.shape[-1]) for part in ("weight", "bias"))
        return F.layer_norm(x, x.shape[-1:], weight, bias, self.bert.get("layer_norm_eps", 1e-12))

    def attend(self, names, x, other, width, heads):
        parts = zip(names, (x, other, other), strict=True)
        q, k, v = (self.linear(name, of, width).view(len(of), heads, -1).transpose(0, 1) for name, of in parts)
        return ((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v).transpose(0, 1).flatten(1)

    def feed_forward(self, at, x, hidden):
        inner = self.activation(self.linear(f"{at}intermediate.dense", x, hidden))
        return self.norm(f"{at}output.LayerNorm", x + self.linear(f"{at}output.dense", inner, x.shape[-1]))

    def layer(self, at, x, heads, hidden):
        names = [f"{at}.attention.self.{part}" for part in ("query", "key", "value")]
        attended = self.linear(
            f"{at}.attention.output.dense", self.attend(names, x, x, x.shape[-1], heads), x.shape[-1]
        )
        return self.feed_forward(f"{at}.", self.norm(f"{at}.attention.output.LayerNorm", x + attended), hidden)

    def text_layers(self, at, x, numbers=None):
        for number in range(self.bert["num_hidden_layers"]) if numbers is None else numbers:
            x = self.layer(f"{at}.encoder.layer.{number}", x, self.bert["num_attention_heads"], 7)
        return x

    def embedded(self, at, values, segment):
        positions = self.weight(f"{at}.embeddings.position_embeddings.weight", 16, WIDTH)[: len(values)]
        return values + positions + self.weight(f"{at}.embeddings.token_type_embeddings.weight", 2, WIDTH)[segment]

    def words(self, at, ids):
        return self.weight(f"{at}.embeddings.word_embeddings.weight", len(VOCABULARY), WIDTH)[ids]

    def visual_bert(self, ids, features, boxes):
        regions = self.linear("bert.embeddings.projection", features, WIDTH)
        for table in ("position", "token_type"):
            regions = regions + self.weight(f"bert.embeddings.{table}_embeddings_visual.weight", 2, WIDTH)[0]
        tokens = torch.cat([self.embedded("bert", self.words("bert", ids), 0), regions])
        states = self.text_layers("bert", self.norm("bert.embeddings.LayerNorm", tokens))
        pooled = self.linear("bert.pooler.dense", states[0], WIDTH).tanh()
        return states[len(ids) - 2] if self.options.get("pooler_strategy") == "vqa" else pooled

    def mmbt(self, ids, features, boxes, keeps_cls=False):
        at, modal = "bert.mmbt.transformer", "bert.mmbt.modal_encoder"
        features, words = F.pad(features, (0, 0, 0, MOST_REGIONS - len(features))), self.words(at, ids)
        if self.options["modal_encoder"]["type"] != "identity":
            features = self.linear(f"{modal}.encoder.lc", features, 9).relu()
        front = torch.cat([words[:1], self.linear(f"{modal}.proj_embeddings", features, WIDTH), words[-1:]])
        tokens = torch.cat([self.embedded(at, front, 1), self.embedded(at, words[0 if keeps_cls else 1 :], 0)])
        states = self.text_layers(at, self.norm(f"{at}.embeddings.LayerNorm", tokens))
        return self.linear(f"{at}.pooler.dense", states[0], WIDTH).tanh()

    def co_attention(self, at, x, other, own, stream, hidden):
        names = [f"{at}.biattention.{part}" for part in (f"query{own}", f"key{3 - own}", f"value{3 - own}")]
        attended = self.linear(f"{at}.biOutput.dense{own}", self.attend(names, x, other, 6, 3), x.shape[-1])
        return self.feed_forward(f"{at}.{stream}_", self.norm(f"{at}.biOutput.LayerNorm{own}", x + attended), hidden)

    def vilbert(self, ids, features, boxes):
        options = self.options
        text = self.norm("bert.embeddings.LayerNorm", self.embedded("bert", self.words("bert", ids), 0))
        places = torch.cat([boxes, (boxes[:, 2:] - boxes[:, :2]).prod(1, keepdim=True)], 1)
        visual = self.linear("bert.v_embeddings.image_embeddings", features, 8)
        visual = visual + self.linear("bert.v_embeddings.image_location_embeddings", places, 8)
        visual, t_done, v_done = self.norm("bert.v_embeddings.LayerNorm", visual), 0, 0
        meetings = list(zip(options["t_biattention_id"], options["v_biattention_id"], strict=True))
        for number, (t_end, v_end) in enumerate([*meetings, (3, 3)]):
            text = self.text_layers("bert", text, range(t_done, t_end))
            for layer in range(v_done, v_end):
                visual = self.layer(f"bert.encoder.v_layer.{layer}", visual, 2, 5)
            t_done, v_done, at = t_end, v_end, f"bert.encoder.c_layer.{number}"
            if number < len(meetings):
                met = self.co_attention(at, text, visual, 2, "t", 7), self.co_attention(at, visual, text, 1, "v", 5)
                text, visual = met if options.get("with_coattention", True) else (text, visual)
        t, v = (self.linear(f"bert.{name}_pooler.dense", x[0], 6).relu() for name, x in (("t", text), ("v", visual)))
        return t + v if options.get("fusion_method") == "sum" else t * v

    def logits(self, text, features, boxes, **options):
        ids = [2, *[VOCABULARY.index(word) for word in text.split()][: LENGTH - 2], 3]
        pooled = getattr(self, self.kind)(ids, features[:MOST_REGIONS], boxes[:MOST_REGIONS], **options)
        hidden = self.activation(self.linear("classifier.0.dense", pooled, len(pooled)))
        return self.linear("classifier.1", self.norm("classifier.0.LayerNorm", hidden), self.options["num_labels"])


def write_mmf_run(folder, kind, keeps_cls=False, **options):
    """Writes data/, bert/ and save/ as an MMF user has them, and returns the logits of data/dev.jsonl."""
    folder, rng = Path(folder), np.random.default_rng(0)
    section = {"bert_model_name": "bert", "training_head_type": "classification", "num_labels": 3}
    section = merged(section | SECTIONS[kind], **options)
    model, logits = Model(kind, section), []
    for part in ("data/features", "bert", "save"):
        (folder / part).mkdir(parents=True)
    for number, text in enumerate(TEXTS):
        features = rng.normal(size=(number + 2, FEATURES)).clip(0).astype(np.float32)
        boxes = np.sort(rng.uniform(0, 40, (len(features), 2, 2)), 1).reshape(-1, 4).astype(np.float32)
        np.save(folder / f"data/features/{number:05}.npy", features)
        info = {"bbox": boxes, "num_boxes": 1, "image_width": 50, "image_height": 40}  # MMF ignores that count.
        np.save(folder / f"data/features/{number:05}_info.npy", info)
        shares = torch.tensor(boxes) / torch.tensor([50, 40, 50, 40])
        logits.append(model.logits(text, torch.tensor(features), shares, **({"keeps_cls": True} if keeps_cls else {})))
    rows = [{"id": at, "img": f"img/{at:05}.png", "text": text, "label": at % 3} for at, text in enumerate(TEXTS)]
    write_rows(folder / "data/dev.jsonl", rows)
    (folder / "bert/vocab.txt").write_text("\n".join(VOCABULARY))
    sizes = {"model_type": "bert", "vocab_size": len(VOCABULARY), "max_position_embeddings": 16}
    (folder / "bert/config.json").write_text(json.dumps(BERT | sizes))
    text = {"type": "bert_tokenizer", "params": {"tokenizer_config": {"type": "bert"}, "max_seq_length": LENGTH}}
    dataset = {
        "data_dir": "data",
        "max_features": MOST_REGIONS,
        "features": {split: ["features"] for split in ("train", "val", "test")},
        "annotations": {split: ["dev.jsonl"] for split in ("train", "val", "test")},
        "processors": {"text_processor": text},
    }
    config = {"model": kind, "datasets": "hateful_memes", "optimizer": {"type": "adam_w", "params": {"lr": 1e-3}}}
    config |= {"model_config": {kind: section | ({} if kind == "mmbt" else sizes)}}
    config["model_config"][kind].pop("model_type", None)
    config |= {"dataset_config": {"hateful_memes": dataset}, "training": {"batch_size": 5, "max_updates": 2}}
    (folder / "save/config.yaml").write_text(yaml.safe_dump(config))
    torch.save({"model": model.weights, "config": config}, folder / "save/best.ckpt")
    return torch.stack(logits)
