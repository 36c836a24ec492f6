"""DPO beside TRL's DPOTrainer. Under plain SGD a weight's change is the sum of its gradients."""

import copy
import functools

import pytest
import torch
import transformers as hf
from PIL import Image

import sennit
from tests.helpers import (
    assert_same,
    curve,
    experiment,
    language_config,
    merged,
    picture,
    read_rows,
    weights,
    write_pairs,
    write_rows,
)
from tests.training.test_distributed import on_ranks

datasets, peft, trl = map(pytest.importorskip, ("datasets", "peft", "trl"))
STEPS, RATE, BETA = 3, 0.02, 0.3


def dpo_config(model, data, **changes):
    """Each step holds all pairs, so their order does not matter."""
    plain = {"optimizer": {"type": "sgd", "lr": RATE, "weight_decay": 0}, "schedule": {"type": "constant", "warmup": 0}}
    shape = {"trainer__steps": STEPS, "trainer__batch_size": len(read_rows(data)), "trainer__max_grad_norm": 0}
    config = language_config({"type": "dpo", "beta": BETA}, model, data, model__dropout=None, **plain, **shape)
    return merged(config, **changes)


def trl_trainer(model, name, rows, **options):
    arguments = trl.DPOConfig(
        "trl", beta=BETA, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[], **options
    )
    reference = None if isinstance(model, peft.PeftModel) else copy.deepcopy(model)
    processor = hf.AutoProcessor.from_pretrained(name)
    return trl.DPOTrainer(
        model, reference, args=arguments, train_dataset=datasets.Dataset.from_list(rows), processing_class=processor
    )


def plain(name):
    return name.removeprefix("backbone.model.").removeprefix("base_model.model.")


def by_trl(config, auto_class=hf.AutoModelForCausalLM):
    """Returns TRL's losses and gradient norms, the start and end of its weights, and its metrics at the end."""
    name, ours = config["model"]["name"], experiment(config).model
    start = {plain(key): weight.detach() for key, weight in ours.named_parameters() if weight.requires_grad}
    model = auto_class.from_pretrained(name)
    if "lora" in config["model"]:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear"))
    trained = {plain(key): weight for key, weight in model.named_parameters() if weight.requires_grad}
    for key, weight in trained.items():
        weight.data.copy_(start[key])
    rows = read_rows(config["data"]["train"])
    for row in rows:
        row |= {"images": list(map(Image.open, row["images"]))} if "images" in row else {}
    trainer = trl_trainer(model, name, rows)
    batch, optimizer = trainer.data_collator(list(trainer.train_dataset)), torch.optim.SGD(trained.values(), RATE)
    losses, norms = [], []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = trainer.compute_loss(model.train(), batch)
        loss.backward()
        losses.append(loss.item())
        norms.append(float(torch.nn.utils.get_total_norm([w.grad for w in trained.values() if w.grad is not None])))
        optimizer.step()
    trainer.compute_loss(model.eval(), batch)
    return losses, norms, start, trained, {key: values[-1] for key, values in trainer._metrics["eval"].items()}


def assert_equals_trl(run, expected):
    losses, norms, start, end, metrics = expected
    assert losses[-1] < losses[0] - 0.01  # The policy has left its reference.
    assert_same(curve(run), losses, 1e-6)
    assert_same(curve(run, "grad_norm"), norms, 1e-6)
    ours = {plain(key): weight for key, weight in weights(run).items()}
    assert ours.keys() == end.keys()
    for key, weight in end.items():
        assert_same(ours[key] - start[key], weight.detach() - start[key], 1e-6)
    names = {"reward_accuracy": "accuracies", "reward_margin": "margins", "chosen_reward": "chosen"}
    for name, theirs in (names | {"rejected_reward": "rejected"}).items():
        assert_same(curve(run, name, "val")[-1], metrics[f"rewards/{theirs}"], 2e-5)


@pytest.mark.slow
def test_loss_and_gradients_equal_trls_on_one_rank_and_on_two(models, cold_cache):
    data = write_pairs("pairs.jsonl")
    ways = {
        "one": {"trainer__check": True},
        "parts": {"trainer__micro_batch_size": 3, "trainer__activation_checkpointing": True, "data__layout": "padded"},
        "ddp": {"trainer__micro_batch_size": 3},
        "fsdp": {"trainer__micro_batch_size": 3, "trainer__strategy": "fsdp"},
    }
    kinds = {"full": dpo_config(models.qwen2, data), "lora": dpo_config(models.qwen2, data, model__lora={"r": 2})}
    jobs = {
        (kind, way): merged(config, output=f"{kind}-{way}", **changes)
        for kind, config in kinds.items()
        for way, changes in ways.items()
    }
    clear = ["cache", "clear"]
    on_ranks(2, [jobs["lora", "ddp"], jobs["lora", "fsdp"], jobs["full", "ddp"], clear, jobs["full", "fsdp"]])
    for kind, config in kinds.items():
        expected = by_trl(config)
        for way in ways:
            if way in ("one", "parts"):
                sennit.data.cache.clear()
                sennit.train(jobs[kind, way])
            assert_equals_trl(f"{kind}-{way}", expected)


def test_plain_texts_equal_trls_though_the_model_has_dropout(models):
    rows = [{"prompt": f"the cat{' is' * n}", "chosen": " very good", "rejected": " bad" * (n + 1)} for n in range(4)]
    config = dpo_config(models.gpt2, write_rows("texts.jsonl", rows))
    assert_equals_trl(sennit.train(config).path, by_trl(config))


def test_pairs_with_images_equal_trls(models):
    rows = read_rows(write_pairs("pairs.jsonl", 3))
    for number, row in enumerate(rows):
        row["images"] = [picture(f"{number}-{at}.png", seed=2 * number + at) for at in range(1 + number % 2)]
    config = dpo_config(models.llava, write_rows("pairs.jsonl", rows))
    assert_equals_trl(sennit.train(config).path, by_trl(config, hf.AutoModelForImageTextToText))


def said(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


ASKED = said("what is red", "a cat", "why")
GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("the cat is very good", "the dog ran far far home"))
TOOL = {"type": "function", "function": {"name": "f", "description": "d", "parameters": {"type": "object"}}}
CALL = [
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}],
    }
]
FORMS = {
    "explicit": {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
    "implicit": {"chosen": ASKED + GOOD, "rejected": ASKED + BAD},
    "tools": {"prompt": ASKED, "chosen": CALL, "rejected": BAD, "tools": [TOOL]},
    "text": {"prompt": "the cat is", "chosen": " red", "rejected": " a dog<|im_end|>"},
    "text that merges": {"prompt": "the cat is ", "chosen": "red", "rejected": "blue"},
    "implicit text": {"chosen": "the cat is red", "rejected": "the cat is very blue"},
}


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3"])
def test_each_form_gives_trls_tokens(models, template):
    source = (trl.chat_template_utils._CHAT_TEMPLATES_DIR / f"{template}.jinja").read_text(encoding="utf-8")
    tokenizer = hf.AutoTokenizer.from_pretrained(models.qwen2, chat_template=source, bos_token="<s>")
    tokenizer.add_tokens(["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"], special_tokens=True)
    tokenizer.save_pretrained("tokenizer")
    trainer = trl_trainer(hf.AutoModelForCausalLM.from_pretrained(models.qwen2), "tokenizer", [FORMS["explicit"]])
    prepare = functools.partial(trainer._prepare_dataset, processing_class=tokenizer, args=trainer.args)
    for form, row in FORMS.items():
        if (form, template) == ("tools", "llama3"):  # That template has no tools.
            continue
        theirs = trainer.data_collator(list(prepare(datasets.Dataset.from_list([row]), dataset_name=form)))
        field = sennit.data.PairField(tokenizer="tokenizer")
        (ours,) = sennit.data.Loader([row], {"pair": field}, batch_size=1, workers=0)
        is_real = theirs["attention_mask"].bool()
        assert ours["input_ids"][is_real].tolist() == theirs["input_ids"][is_real].tolist(), form
        assert (ours["labels"] != -100).tolist() == theirs["completion_mask"].bool().tolist(), form
