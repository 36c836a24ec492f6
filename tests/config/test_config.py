import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from sennit import ConfigError
from sennit.api.describing import json_schema
from sennit.config.loading import RECIPES, recipes
from sennit.experiment.schema import read_config
from sennit.experiment.unused import unused_settings
from tests.helpers import configured, refused
from tests.training.small_runs import small_config

BASE = """task: classify
data:
  train: train.csv
  fields:
    text: {}
    label: {names: [no, yes, 007]}
optimizer: {lr: 1e-4}
"""


def settings(text=BASE, *overrides):
    Path("sub").mkdir(exist_ok=True)
    Path("sub/c.yaml").write_text(text)
    return read_config("sub/c.yaml", overrides)[0]


def test_the_schema_types_the_scalars():
    read = settings()
    assert read.data.fields["label"].names == ["no", "yes", "007"]
    assert read.optimizer.lr == 1e-4


def test_a_path_is_relative_to_where_it_is_stated(tmp_path):
    assert settings().data.train.path == str(tmp_path / "sub/train.csv")
    assert settings(BASE, "data.train=x.csv").data.train.path == str(tmp_path / "x.csv")
    assert settings(BASE, "+data.root=far").data.train.path == str(tmp_path / "far/train.csv")


def test_includes_merge_beneath_and_a_new_type_replaces_the_node():
    Path("base.yaml").write_text(BASE + "model: {type: concat, hidden: 7, encoders: {text: {width: 16}}}")
    read = settings("include: [../base.yaml]\nseed: 3\nmodel: {dropout: 0.5}")
    assert (read.seed, read.model.hidden, read.model.dropout) == (3, 7, 0.5)
    other = settings("include: ../base.yaml", "model.type=mbt").model
    assert (other.type, other.encoders["text"].width) == ("mbt", 16)


def test_all_errors_come_together_with_their_lines():
    with pytest.raises(ConfigError) as raised:
        settings(BASE.replace("text: {}", "text: {max_lenght: 9}") + "trainer:\n  epochs: many\nsead: 1\n")
    found = [(each.file, each.line, each.code) for each in raised.value.findings]
    assert found == [
        ("sub/c.yaml", 5, "config-unknown-key"),
        ("sub/c.yaml", 9, "config-value"),
        ("sub/c.yaml", 10, "config-unknown-key"),
    ]
    assert '"max_length"' in raised.value.findings[0].fix


@pytest.mark.parametrize(
    ("extra", "code", "word"),
    [
        ("model_config: {mmbt: {}}", "config-unknown-key", "Use model"),
        ("training: {fp16: true}", "config-unknown-key", "trainer.precision"),
        ("trainer: {lr: 1}", "config-unknown-key", "optimizer.lr"),
        ("model: visualbert", "config-value", "visual_bert"),
        ("task: vqa", "config-duplicate", "keep one"),
        ("a: [1", "config-syntax", "quotes"),
        ("include: c.yaml", "config-cycle", "remove"),
        ("include: fashoin", "config-missing", "fashion"),
        ("plugins: [nowhere.py]", "plugin-import", ".py"),
        ("model: {type: mbt, layers: 3, fusion_layer: 2}", "config-value", "1 or less"),
    ],
)
def test_a_mistake_names_its_fix(extra, code, word):
    assert word in refused(code, settings, BASE + extra).fix


def test_optimizer_keys_are_those_of_the_optimizer():
    assert settings(BASE, "optimizer.type=sgd", "optimizer.momentum=0.9").optimizer.model_extra == {"momentum": 0.9}
    assert "betas" in refused("config-unknown-key", settings, BASE, "optimizer.beta=[0.9, 0.9]").fix


def test_interpolation_and_removing_a_field():
    read = settings(BASE + "seed: 4\noutput: out-${seed}", "data.fields.text=false")
    assert read.output.endswith("out-4")
    assert list(read.data.fields) == ["label"]


@pytest.mark.parametrize("recipe", recipes())
def test_a_resolved_config_reads_back_the_same(recipe):
    first = read_config(recipe, ["data.root=somewhere"])[0]
    Path("again.yaml").write_text(first.as_yaml())
    assert read_config("again.yaml")[0].as_tree() == first.as_tree()
    assert "Data:" in (RECIPES / f"{recipe}.yaml").read_text()


def test_the_command_shows_origins(cli):
    settings()
    status, out, _ = cli("config", "sub/c.yaml", "seed=5")
    rows = {line.split()[0]: line.split()[-1] for line in out.splitlines()}
    assert (status, rows["seed"], rows["optimizer.lr"], rows["trainer.epochs"]) == (
        0,
        "override",
        "sub/c.yaml:7",
        "default",
    )
    assert json.loads(cli("config", "sub/c.yaml", "--json")[1])["optimizer"]["lr"] == 1e-4
    assert cli("config", "sub/c.yaml", "sed=1")[0] == 2


def test_the_json_schema_takes_the_recipes_and_refuses_typos():
    validator = jsonschema.Draft202012Validator(json_schema())
    for recipe in recipes():
        validator.validate(yaml.safe_load((RECIPES / f"{recipe}.yaml").read_text()))
    for wrong in (
        {"trainer": {"epoch": 1}},
        {"data": {"fields": {"image": {"sise": 1}}}},
        {"model": {"type": "hf", "nam": 1}},
    ):
        assert not validator.is_valid(wrong)


def test_a_new_schedule_or_optimizer_keeps_what_all_of_them_have():
    read = settings(BASE + "schedule: {warmup: 7}", "optimizer.lr=0.5", "schedule.type=linear", "optimizer=sgd")
    assert (read.schedule.type, read.schedule.warmup, read.optimizer.lr) == ("linear", 7, 0.5)


def test_an_override_of_a_type_names_what_it_resets(caplog):
    with caplog.at_level("INFO", "sennit"):
        settings(BASE + "model: {type: concat, hidden: 7, encoders: {text: {}}}", "model.type=mbt")
    assert 'sets "model.hidden" back' in caplog.text


@pytest.mark.parametrize("override", ["data.fields.image=false", "model.encoders.image=false"])
def test_one_override_drops_a_field_with_its_encoder(override):
    text = BASE.replace("text: {}", "text: {}\n    image: img") + "model: {encoders: {image: {}, text: {}}}"
    read = settings(text, override)
    assert (list(read.data.fields), list(read.model.encoders)) == (["text", "label"], ["text"])
    assert read.data.split_by["image"].column == "img"
    assert settings(read.as_yaml()).as_tree() == read.as_tree()


def test_dropping_a_field_that_is_not_there_is_named(caplog):
    for override in ("data.fields.txt=false", "model.encoders.txt=false"):
        assert refused("config-unknown-key", settings, BASE, override).fix == 'did you mean "text"?'
    assert '"text", "label"' in refused("config-unknown-key", settings, BASE, "data.fields.photo=false").fix
    settings(BASE.replace("text: {}", "text: {}\n    txt: false"))
    assert 'did you mean "text"?' in caplog.text


@pytest.mark.parametrize(
    ("accept", "has_plugins", "fixes"),
    [
        (["label-scores", "code-changed"], False, []),
        (["label_scores"], False, ['did you mean "label-scores"?']),
        (["label-score", "price-odd"], True, ['did you mean "label-scores"?']),
    ],
)
def test_a_code_in_accept_that_no_finding_has_is_named(accept, has_plugins, fixes):
    Path("plugin.py").touch()
    config = configured(small_config(accept=accept, plugins=["plugin.py"] * has_plugins))
    assert [finding.fix for finding in unused_settings(config, 1)] == fixes


@pytest.mark.parametrize(("root", "count"), [(".", 0), ("mistyped", 1)])
def test_a_root_under_which_nothing_is_read_is_named(root, count):
    findings = list(unused_settings(configured(small_config(data__root=root)), 1))
    assert ["data.root has no effect" in finding.message for finding in findings] == [True] * count


def test_no_recipe_has_an_idle_setting_and_a_config_with_one_is_told():
    assert [finding for name in recipes() for finding in unused_settings(configured(name), None)] == []
    (finding,) = unused_settings(configured(small_config(data__group_by="text")), None)
    assert "data.group_by has no effect" in finding.message


def test_a_path_with_a_dollar_and_a_brace_stays_a_path(tmp_path):
    Path("sub/${a}").mkdir(parents=True)
    read = settings(BASE.replace("train.csv", "${a}/train.csv") + "output: 'out\\${b}'")
    assert (read.data.train.path, Path(read.output).name) == (str(tmp_path / "sub/${a}/train.csv"), "out${b}")
    assert settings(read.as_yaml()).as_tree() == read.as_tree()


@pytest.mark.parametrize(
    ("item", "code"),
    [
        ("'${{k{}}}'", "limit-interpolation"),
        ("'${{..k{}}}'", "limit-interpolation"),
        ("'${{oc.select:k{}}}'", "limit-interpolation"),
        ("*k{}", "config-syntax"),
    ],
)
def test_a_config_that_expands_without_end_is_refused(item, code):
    levels = [f"k{n + 1}: &k{n + 1} [{', '.join([item.format(n)] * 9)}]" for n in range(12)]
    assert "limit" in refused(code, settings, "\n".join([BASE, "k0: &k0 text", *levels])).message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(encoding):
    Path("c.yaml").write_text(BASE + "output: café", encoding, newline="\r\n")
    assert read_config("c.yaml")[0].output.endswith("café")
    Path("c.yaml").write_text(BASE + "output: café x", "cp1252")
    assert "UTF-8" in refused("config-syntax", read_config, "c.yaml").fix


@pytest.mark.parametrize(
    ("text", "line", "fix"),
    [
        ("task: classify\nseed:\u00a03\noutput: run", 2, "no-break space in column 6"),
        ("task\uff1aclassify\nseed: 3", 1, "fullwidth colon in column 5"),
        ("```yaml\ntask: classify\n```", 1, "```"),
    ],
)
def test_what_pasting_does_to_yaml_is_named(text, line, fix):
    Path("pasted.yaml").write_text(text, encoding="utf-8")
    finding = refused("config-syntax", read_config, "pasted.yaml")
    assert (finding.line, fix in finding.fix) == (line, True)
