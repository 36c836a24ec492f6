"""A shortcut is proved on the rows that a run holds, or is not taken."""

import pytest
import torch
import transformers

import sennit
from sennit.models.unpadded import hooks
from sennit.models.unpadded.routes import Route
from tests import tiny
from tests.helpers import assert_same, experiment, first_batch, gradients, language_config, picture, refused, write_rows

SHORT, LONG = ["a red cat", "a dog on a mat"], ["the cat sat on the mat " * 14, "hello dog " * 40]


def on_texts(model, texts, *overrides):
    rows = write_rows("t.jsonl", [{"text": text} for text in texts])
    return experiment(language_config("sft", model, rows), *overrides)


def routes(built):
    return list(built.model.backbone.packed_body.verdicts.values())


def slowed(caplog):
    return [record.getMessage() for record in caplog.records if "only slower" in record.getMessage()]


def body_of(built):
    return built.model.backbone.packed_body.body


@pytest.fixture(autouse=True)
def _with_notes(caplog):
    caplog.set_level("INFO", "sennit")


@pytest.mark.parametrize(
    ("model_type", "window"),
    [("mistral", {"sliding_window": 100}), ("llama4_text", {"attention_chunk_size": 100, "num_local_experts": 2})],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_window_ends_packing_once_a_row_outgrows_it(models, model_type, window, dtype):
    """In bf16, the few tokens that the window hides change the output by less than rounding does."""
    sizes = {**models.bytes, **tiny.SMALL, "num_key_value_heads": 2, "head_dim": 8, "intermediate_size_mlp": 64}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **window)
    for part in (transformers.AutoModelForCausalLM.from_config(config), tiny.byte_tokenizer()):
        part.save_pretrained("model")
    built = on_texts("./model", ["cat " * 102, "dog " * 60, *SHORT])
    built.model.to(dtype).eval()
    batches = [built.prefetcher("train").batch(built.samples("train").pick(rows)) for rows in ([2, 3], [0, 1])]
    assert 100 < batches[1]["input_ids"].shape[1] < 110
    for batch in batches:
        built.model(batch)
    assert routes(built)[1] > Route.PACKED
    assert model_type != "mistral" or routes(built)[0] == Route.SHARED


def test_the_first_image_is_tried_when_it_comes(models, caplog):
    rows = [{"prompt": "what", "response": text} for text in SHORT * 2]
    rows[-1]["image"] = picture("0.jpg")
    config = language_config("sft", models.llava, write_rows("t.jsonl", rows))
    built, plain = experiment(config), experiment(config, "data.layout=padded")

    def mix_rows_that_have_an_image(model):
        """No trial on text shows that an image changes its neighbours."""
        has_image = []
        model.backbone.model.register_forward_pre_hook(
            lambda module, args, kwargs: has_image.append("pixel_values" in kwargs), with_kwargs=True
        )
        model.backbone.packed_body.body.norm.register_forward_hook(
            lambda module, args, states: states + has_image[-1] * states[:, :1]
        )

    for model in (built.model, plain.model):
        mix_rows_that_have_an_image(model)
    assert_same(gradients(built, count=2), gradients(plain, count=2))
    assert (routes(built), slowed(caplog)) == ([Route.SHARED], [])
    assert_same(gradients(built, count=4), gradients(plain, micro=1, count=4))
    assert routes(built) == [Route.SHARED, Route.ALONE]
    (said,) = slowed(caplog)
    assert "with images, since padding would change its output" in said


def test_a_shortcut_that_raises_only_in_training_gives_way_and_says_so_once(models, monkeypatch, caplog):
    attend = hooks.attend

    def without_gradients(query, *arguments, **options):
        if query.requires_grad:
            raise NotImplementedError("this kernel has no backward pass")
        return attend(query, *arguments, **options)

    monkeypatch.setattr(hooks, "attend", without_gradients)
    built, plain = on_texts(models.llama, SHORT + LONG), on_texts(models.llama, SHORT + LONG, "data.layout=padded")
    for count in (2, 4):
        assert_same(gradients(built, count=count, training=True), gradients(plain, count=count, training=True))
    assert routes(built) == [Route.PADDED] * 2
    (said,) = slowed(caplog)
    assert "this kernel has no backward pass" in said


@pytest.mark.parametrize("task", ["sft", "mlm"])
def test_the_plain_path_is_the_model_as_transformers_wrote_it(models, task):
    name = {"sft": models.llama, "mlm": models.roberta}[task]
    rows = write_rows("t.jsonl", [{"text": text} for text in SHORT + LONG])
    fields = {"text": {"type": "sentence_pairs", "next_sentence": False}} if task == "mlm" else {}
    built = experiment(language_config(task, name, rows, data__fields=fields), "data.layout=padded")
    model, calls = built.model.backbone.model, []

    def look(layer, args):
        hooked = [part for part in model.modules() if part._forward_hooks or part._forward_pre_hooks]
        calls.append((hooked, model.config._attn_implementation, args[0].shape))

    gradients(built, count=4)
    table = model.get_input_embeddings()
    table.register_forward_pre_hook(look)
    gradients(built, count=4)
    assert calls == [([table], "sdpa", first_batch(built, 4)["input_ids"].shape)]
    assert [part for part in model.modules() if "forward" in vars(part)] == []


@pytest.mark.parametrize("layout", ["auto", "padded"])
def test_where_padding_changes_the_output_each_row_runs_alone(models, layout, caplog):
    built = on_texts(models.llama, SHORT + LONG, f"data.layout={layout}")
    body_of(built).norm.register_forward_hook(lambda module, args, states: states * states.shape[1] / 64)
    assert_same(gradients(built, count=4), gradients(built, micro=1, count=4))
    assert set(routes(built)) == {Route.ALONE}
    assert sum("runs one row at a time" in said and "padding would change" in said for said in slowed(caplog)) == 1


def test_a_model_that_sees_later_tokens_is_refused_for_next_tokens(models):
    for part in (
        transformers.AutoModelForCausalLM.from_config(transformers.BertConfig(**models.bytes, **tiny.SMALL)),
        tiny.byte_tokenizer(),
    ):
        part.save_pretrained("model")
    finding = refused("model-unfit", lambda: gradients(on_texts("./model", LONG), count=2))
    assert "sees the later tokens" in finding.message
    gradients(on_texts("./model", LONG, "model.config={is_decoder: true}"), count=2)


def test_a_fault_inside_transformers_is_not_the_users_to_mend(models):
    config = language_config("sft", models.llama, write_rows("t.jsonl", [{"text": text} for text in SHORT + LONG]))
    findings = sennit.check(config, "model.config={num_key_value_heads: 3}", "model.pretrained=false").findings
    errors = [finding for finding in findings if finding.severity == "error"]
    assert {finding.code for finding in errors} == {"model-failed"}
    assert all("called as transformers wrote it" in error.message and "mend" not in error.fix for error in errors)
