"""Tiny random models with real tokenizers, saved as folders, so that the tests need no hub."""

import functools

import tokenizers
import torch
import transformers as hf

WORDS = "a the is red green blue thing very good bad film cat dog sat on mat ran far home yes no what why hello".split()  # noqa: SIM905
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
PICTURE = {"image_size": 32, "patch_size": 8}


def word_tokenizer():
    letters = "abcdefghijklmnopqrstuvwxyz0123456789.,!?"
    tokens = dict.fromkeys(
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *letters, *(f"##{c}" for c in letters)]
    )
    return hf.BertTokenizer(vocab={token: at for at, token in enumerate(tokens)})


def byte_tokenizer(template=CHATML, eos="<|im_end|>", special=("<|im_start|>", "<|im_end|>"), **more):
    """It has no pad token."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=340, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([" ".join(WORDS) + "\n\n"] * 3, trainer)
    backend.add_special_tokens(list(special))
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos, chat_template=template, **more)


def saved(build):
    @functools.cached_property
    @functools.wraps(build)
    def folder(self):
        path = self.root / build.__name__
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            for part in build(self):
                part.save_pretrained(path)
        return str(path)

    return folder


class Models:
    def __init__(self, root):
        self.root = root
        self.words = {"vocab_size": len(word_tokenizer()), "initializer_range": 0.1}
        self.bytes = {
            "vocab_size": len(byte_tokenizer()) + 1,
            "initializer_range": 0.1,
            "bos_token_id": None,
            "eos_token_id": None,
        }

    @saved
    def bert(self):
        return hf.BertForPreTraining(hf.BertConfig(**self.words, **SMALL)), word_tokenizer()

    @saved
    def roberta(self):
        config = hf.RobertaConfig(**self.words, **SMALL, pad_token_id=0, type_vocab_size=1, max_position_embeddings=514)
        return hf.RobertaForMaskedLM(config), word_tokenizer()

    @saved
    def distilbert(self):
        config = hf.DistilBertConfig(**self.words, dim=32, n_layers=2, n_heads=4, hidden_dim=64)
        return hf.DistilBertForMaskedLM(config), word_tokenizer()

    @saved
    def mpnet(self):
        """Its attention has a relative position bias, so it cannot run packed."""
        return hf.MPNetForMaskedLM(hf.MPNetConfig(**self.words, **SMALL)), word_tokenizer()

    @saved
    def visual_bert(self):
        model = hf.VisualBertModel(hf.VisualBertConfig(**self.words, **SMALL, visual_embedding_dim=16, pad_token_id=0))
        for table in (model.embeddings.visual_position_embeddings, model.embeddings.visual_token_type_embeddings):
            torch.nn.init.normal_(table.weight, std=0.1)
        return model, word_tokenizer()

    @saved
    def vilt(self):
        config = hf.ViltConfig(**self.words, **SMALL, **PICTURE, max_position_embeddings=64)
        return hf.ViltModel(config), word_tokenizer()

    @saved
    def llama(self):
        config = hf.LlamaConfig(**self.bytes, **SMALL, num_key_value_heads=2, tie_word_embeddings=True)
        return hf.LlamaForCausalLM(config), byte_tokenizer()

    @saved
    def qwen2(self):
        return hf.Qwen2ForCausalLM(hf.Qwen2Config(**self.bytes, **SMALL, num_key_value_heads=2)), byte_tokenizer()

    @saved
    def mixture(self):
        experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        config = hf.Qwen3MoeConfig(**self.bytes, **SMALL, **experts, num_key_value_heads=2, head_dim=8)
        return hf.Qwen3MoeForCausalLM(config), byte_tokenizer()

    @saved
    def t5(self):
        tokenizer = byte_tokenizer(None, "</s>", ("<pad>", "</s>"), pad_token="<pad>")
        ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="$A </s>", special_tokens=[("</s>", tokenizer.eos_token_id)]
        )
        sizes = {"vocab_size": len(tokenizer), "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
        config = hf.T5Config(**sizes, **ids, decoder_start_token_id=tokenizer.pad_token_id)
        return hf.T5ForConditionalGeneration(config), tokenizer

    @saved
    def flan(self):
        """A T5 whose head has weights of its own, though transformers says that it is tied."""
        model = hf.AutoModelForSeq2SeqLM.from_pretrained(self.t5)
        model.config.scale_decoder_outputs = False
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) / 5)
        return model, hf.AutoTokenizer.from_pretrained(self.t5)

    @saved
    def gpt2(self):
        config = hf.GPT2Config(**self.bytes, n_embd=32, n_layer=2, n_head=4, n_positions=256)
        return hf.GPT2LMHeadModel(config), byte_tokenizer(template=None)

    @saved
    def vit(self):
        return (hf.ViTModel(hf.ViTConfig(**SMALL, **PICTURE, initializer_range=0.1)),)

    @saved
    def resnet(self):
        return (
            hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")),
        )

    @saved
    def clip(self):
        text = SMALL | {"vocab_size": self.words["vocab_size"], "bos_token_id": 2, "eos_token_id": 3, "pad_token_id": 0}
        tokenizer = word_tokenizer()
        tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names = ["input_ids", "attention_mask"]
        return hf.CLIPModel(
            hf.CLIPConfig(text_config=text, vision_config=SMALL | PICTURE, projection_dim=16)
        ), tokenizer

    @saved
    def siglip(self):
        text = SMALL | {
            "vocab_size": self.words["vocab_size"],
            "max_position_embeddings": 16,
            "bos_token_id": 2,
            "eos_token_id": 3,
        }
        return hf.SiglipModel(hf.SiglipConfig(text_config=text, vision_config=SMALL | PICTURE)), word_tokenizer()

    @saved
    def detr(self):
        backbone = hf.ResNetConfig(
            embedding_size=8, hidden_sizes=[8, 8, 8, 24], depths=[1] * 4, out_features=["stage4"]
        )
        sizes = {
            f"{side}_{key}": n
            for side in ("encoder", "decoder")
            for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
        }
        return (hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=backbone, d_model=32, num_queries=6, **sizes)),)

    @saved
    def llava(self):
        template = CHATML.replace(
            "{{ m.content }}", "{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}"
        )
        tokenizer = byte_tokenizer(None, special=("<|im_start|>", "<|im_end|>", "<image>"))
        text = hf.LlamaConfig(**self.bytes, **SMALL, num_key_value_heads=2)
        image_id = tokenizer.convert_tokens_to_ids("<image>")
        config = hf.LlavaConfig(
            vision_config=hf.CLIPVisionConfig(**SMALL, **PICTURE),
            text_config=text,
            image_token_index=image_id,
            vision_feature_layer=-1,
        )
        pictures = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
        options = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
        return hf.LlavaForConditionalGeneration(config), hf.LlavaProcessor(
            pictures, tokenizer, chat_template=template, **options
        )
