"""Makes api.md from the signatures and docstrings of the public names. generate.py writes it.

Signatures are read from the source, since Python's own text for a type changes between its versions.
"""

import ast
import dataclasses
import importlib
import inspect
import json
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol

import sennit
import sennit.data
import sennit.protocols

PACKAGES = (sennit, sennit.data, sennit.protocols)
NO_DOCSTRING = "*This has no description yet.*"
LONGEST_LINE = 100

INTRODUCTION = """\
# Python API

This page is generated from the source by `docs/generate.py`.

The names here, the commands and the config keys are public, and keep working in later releases. Everything else is
internal. `Batch`, `Field` and `Source` can be imported from both `sennit` and `sennit.data`.

- A `config` is a file, a recipe's name or a dict.
- `overrides` are `"key=value"` strings, as on the command line.
- Data may be a [DataFrame](tables.md).
- Messages go to the `sennit` logger. Call `logging.basicConfig(level="INFO")` to see progress.

The signatures use these short names for types:"""

FIELDS = """ImageField TextField LabelField AnswersField RegionsField VideoField AudioField ArrayField NumberField
CategoryField DateField TargetField SentencePairsField MaskedTextField ChatField Seq2SeqField PairField"""


class Group(NamedTuple):
    title: str
    introduction: str
    names: str


GROUPS = [
    Group(
        "Training",
        "See [Your data](your-data.md), [Training](training.md) and [Evaluating](evaluating.md). `evaluate` returns "
        "what `sennit eval --json` prints.",
        "init train Run evaluate",
    ),
    Group(
        "Sweeps, comparisons and audits",
        "See [Sweeps](sweeps.md), [Comparing runs](comparing.md) and [Audits](audits.md). `compare` returns what "
        "`sennit compare --json` prints.",
        "sweep Sweep compare audit",
    ),
    Group(
        "Checking",
        "See [The doctor](doctor.md). `show` returns what `sennit show --json` prints.",
        "check checkup Report Finding show align_padding",
    ),
    Group(
        "Predicting",
        "See [Predicting](predicting.md), [Pretrained models](pretrained.md), [Explaining](explaining.md), "
        "[Searching](searching.md) and [Several tasks](several-tasks.md). `Predictor.write` returns an object with "
        "the counts `good` and `failed`, and the `first_error`.",
        "load Predictor Explain Catalogue",
    ),
    Group("Chatting", "See [Fine-tuning](fine-tuning.md).", "chat Chat"),
    Group(
        "Serving, exporting and importing",
        "See [Serving](serving.md), [Exporting](exporting.md), [ONNX](onnx.md), [Region features](regions.md) and "
        "[From MMF](from-mmf.md).",
        "serve export extract import_mmf",
    ),
    Group(
        "Errors",
        "See [Troubleshooting](troubleshooting.md). Every error has `findings`, a list of `Finding`.",
        "SennitError ConfigError BadSample",
    ),
    Group("Loading data", "See [The loader](loader.md).", "read Loader Batch"),
    Group(
        "Built-in fields",
        "See [Fields](fields.md). Each takes its column, and then its config keys as keyword arguments. "
        "[The config reference](config.md) lists the keys by type: `image` for `ImageField`, `masked_text` for "
        "`MaskedTextField`, and so on. Once a field is in a `Loader`, a label has `names` and a text has "
        "`tokenizer.vocab_size`.",
        FIELDS,
    ),
    Group("Plugins", "See [Plugins](extending.md).", "register Callback"),
    Group(
        "Metrics and losses",
        "See [Your own metrics and losses](extending-metrics.md).",
        "Metric EvaluationRow Loss",
    ),
    Group(
        "Tasks",
        "See [Your own tasks](extending-tasks.md).",
        "Task Logits TokenLogits Embeddings TrainStep Forward Ranks Head Model",
    ),
    Group(
        "Encoders, backbones and heads",
        "See [Your own encoders, backbones and heads](extending-models.md).",
        "Encoder Input Tokens Pretrained Backbone Blueprint States StateSizes HeadSpec UnfitBackbone Network",
    ),
    Group(
        "Sources and fields",
        "See [Your own sources and fields](extending-data.md).",
        "Field Sample Media Source FileSource Row",
    ),
    Group(
        "Protocols",
        "See [Optional protocols](extending-protocols.md). A field or a task meets a protocol by having its members.",
        """Truncates HasIdentity Describes ChecksRows NamesFiles ReadsSegments HasVersion HasThumbnail HasPictures
        HasGroups SharesFiles Links Surveys FitsUnderOverrides Fits ReviewsSurvey FindsUnlabelled HasClasses
        ChangesForPrediction DescribesInput Saves HasVocabulary HasLengths MakesPairs Exports MakesExamples Generates
        HasActivation""",
    ),
    Group(
        "Types in the protocols",
        "See [Optional protocols](extending-protocols.md).",
        "Item Survey Tally ExportTarget Processors ProcessorCall Examples",
    ),
]

MEMBERS = dict.fromkeys(f"{FIELDS} SennitError ConfigError BadSample Logits TokenLogits Embeddings".split(), "") | {
    "Report": "findings coverage bad_rows ok of verdict as_json",
    "Metric": """higher_is_better bounds interval needs of_generated_text of_tool_calls compute count interval_of
        misfit""",
    "EvaluationRow": "part",
    "Loss": "activation compute untrained",
    "Task": """heads default_metrics monitor main_metric weights prediction_keys default_fields field_types uses_dropout
        needs_negatives scores_rows_alone decided_on_val decisions head losses counts untrained_loss evaluation_rows
        chance_scores predict step evaluation_step total decide review_decisions review_columns stored_settings judge
        metrics may_measure""",
    "TrainStep": "batches weights model backward ranks __iter__",
    "Ranks": "rank size add gather concatenate",
    "Model": "heads forward",
    "Encoder": "width build encode freeze settings_read poolings placed",
    "Pretrained": "transformers",
    "Backbone": """state_sizes attached_heads lowers_pretrained_lr settings_of_meaning forward build_encoders only
        blocks pooling_encoders generate fields_used field_type field_defaults encoder_settings build""",
    "Blueprint": "inputs heads pretrained token_fields needs_vectors",
    "Network": "forward generate without_adapters",
    "Field": "is_target modality threadsafe expands pad_values load load_many collate finish columns key variant",
    "Sample": "id row part training record place folder __getitem__ rng",
    "Media": "of read open name version",
    "Source": "fingerprint threadsafe findings name __len__ __getitem__ place columns folder",
    "FileSource": "parse accepts find_files also_reads is_aside folder_of",
}
"""The members to show, for the classes whose other members are internal. Of the rest, every public one is shown."""

SPECIAL_METHODS = ("__call__", "__getitem__", "__iter__", "__len__")
FOR_THE_REGISTRY = ("kind", "Settings")
MADE_BY_SENNIT = """Report Predictor Chat TrainStep Ranks Pretrained Blueprint Network Sample Media Tally ExportTarget
Processors"""
"""The classes that users are handed and do not construct."""

ALIASES = {
    "ConfigLike": "sennit.config.loading",
    "Columns": "sennit.api.requests",
    "Result": "sennit.api.answering",
    "Record": "sennit.data.columns",
    "Rows": "sennit.metrics.base",
    "IntervalKind": "sennit.metrics.base",
    "Outputs": "sennit.tasks.base",
    "Severity": "sennit.errors",
    "Item": "sennit.data.fields.base",
    "Survey": "sennit.data.fields.protocols",
    "ProcessorCall": "sennit.data.fields.exporting",
}
"""The module of each type alias, which the alias itself does not know."""


class Definition(NamedTuple):
    node: ast.stmt
    module: str
    doc: str


# Reading the source.


def definitions(body, module):
    """Returns the functions, classes and variables of a module's or a class's body, by name."""
    found = {}
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = Definition(node, module, ast.get_docstring(node) or "")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            has_doc = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            doc = inspect.cleandoc(str(following.value.value)) if has_doc else ""
            found[ast.unparse(target)] = Definition(node, module, doc)
    return found


@cache
def module_definitions(module):
    source = Path(importlib.import_module(module).__file__).read_text(encoding="utf-8")
    return definitions(ast.parse(source).body, module)


def definition_of(value):
    return module_definitions(value.__module__)[value.__name__]


def own_members(cls):
    return definitions(definition_of(cls).node.body, cls.__module__)


def is_record(cls):
    return dataclasses.is_dataclass(cls) or issubclass(cls, tuple)


# Writing code as text.


def type_text(node):
    """Returns an annotation without the names of modules."""
    is_quoted = isinstance(node, ast.Constant) and isinstance(node.value, str)
    text = node.value if is_quoted else ast.unparse(node)
    text = text.replace("'", '"' if "Literal[" in text else "").replace("_Spoolable", "Any")
    return re.sub(r"\b[a-z_]+\.(?=\w)", "", text)


def value_text(node, module):
    """Returns a default as a caller would write it."""
    if isinstance(node, ast.Name):
        constant = getattr(importlib.import_module(module), node.id, None)
        return json.dumps(constant) if isinstance(constant, str) else node.id
    text = ast.unparse(node).replace("'", '"').replace("_Spoolable()", "None")
    text = re.sub(r"^field\(default_factory=(\w+).*", r"\1()", text)
    return {"dict()": "{}", "list()": "[]"}.get(text, text)


def declaration(name, annotation, default, module):
    text = f"{name}: {type_text(annotation)}" if annotation else name
    return f"{text} = {value_text(default, module)}" if default else text


def variable_declaration(name, variable):
    return declaration(name, getattr(variable.node, "annotation", None), variable.node.value, variable.module)


def parameters(function):
    arguments, module = function.node.args, function.module
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    listed = []
    for argument, default in zip(positional, defaults, strict=True):
        if argument.arg not in ("self", "cls"):
            listed.append(declaration(argument.arg, argument.annotation, default, module))
    if arguments.vararg:
        listed.append(declaration(f"*{arguments.vararg.arg}", arguments.vararg.annotation, None, module))
    elif arguments.kwonlyargs:
        listed.append("*")
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        listed.append(declaration(argument.arg, argument.annotation, default, module))
    if arguments.kwarg:
        listed.append(declaration(f"**{arguments.kwarg.arg}", arguments.kwarg.annotation, None, module))
    return listed


def code_block(text):
    return f"```text\n{text}\n```"


def signature_block(start, listed, end=""):
    line = f"{start}({', '.join(listed)}){end}"
    if len(line) <= LONGEST_LINE:
        return code_block(line)
    return code_block("\n".join([f"{start}(", *(f"    {parameter}," for parameter in listed), f"){end}"]))


def decorators(definition):
    return {ast.unparse(decorator) for decorator in getattr(definition.node, "decorator_list", ())}


def is_method(member):
    return isinstance(member.node, ast.FunctionDef) and not decorators(member) & {"property", "cached_property"}


# Writing the entries. Each is a list of paragraphs.


def function_entry(name, function):
    start = f"@classmethod\n{name}" if "classmethod" in decorators(function) else name
    end = f" -> {type_text(function.node.returns)}" if function.node.returns else ""
    return [signature_block(start, parameters(function), end), function.doc or NO_DOCSTRING]


def alias_text(name):
    return f"{name} = {type_text(module_definitions(ALIASES[name])[name].node.value)}"


def attribute_line(name, member):
    if isinstance(member.node, ast.FunctionDef):
        return bullet(declaration(name, member.node.returns, None, member.module), member.doc or NO_DOCSTRING)
    return bullet(variable_declaration(name, member), member.doc)


def bullet(code, doc):
    return f"- `{code}`: {' '.join(doc.split())}" if doc else f"- `{code}`"


def constructor(cls, bases):
    """Returns the signature that makes an instance, with what its docstring adds."""
    if is_record(cls):
        members, accepted = own_members(cls), inspect.signature(cls).parameters
        listed = [variable_declaration(name, members[name]) for name in accepted]
        is_keyword_only = all(parameter.kind is parameter.KEYWORD_ONLY for parameter in accepted.values())
        return [signature_block(cls.__name__, ["*", *listed] if is_keyword_only else listed)], ""
    for base in bases:
        if init := own_members(base).get("__init__"):
            return [signature_block(cls.__name__, parameters(init))], init.doc
    return [], ""


def class_entry(name, cls):
    bases = [base for base in cls.__mro__ if base.__module__.startswith("sennit.")]
    # A public class in sennit.compat extends an internal one of the same name. The two are shown as one.
    namesakes = [base for base in bases if base.__name__ == name]
    members = {}
    for base in reversed(namesakes):
        documented = {key: member for key, member in members.items() if member.doc}
        members |= own_members(base) | documented
    doc = next((definition_of(base).doc for base in namesakes if definition_of(base).doc), "")
    if not doc and Protocol not in cls.__bases__:  # A protocol is described by its members.
        doc = NO_DOCSTRING

    is_constructed = name not in MADE_BY_SENNIT.split()
    signature, init_doc = constructor(cls, bases) if is_constructed else ([], "")
    in_signature = list(inspect.signature(cls).parameters) if is_constructed and is_record(cls) else []
    public = [key for key in members if not key.startswith("_") or key in SPECIAL_METHODS]
    shown = MEMBERS[name].split() if name in MEMBERS else public
    shown = [key for key in shown if key not in (*in_signature, *FOR_THE_REGISTRY)]

    attributes = [bullet(key, members[key].doc) for key in in_signature if members[key].doc]
    attributes += [attribute_line(key, members[key]) for key in shown if not is_method(members[key])]
    paragraphs = [*signature, doc, init_doc, "\n".join(attributes)]
    for key in shown:
        if is_method(members[key]):
            paragraphs += function_entry(f"{name}.{key}", members[key])
    return paragraphs


def entry(name):
    package = next(package for package in PACKAGES if name in package.__all__)
    heading, value = f"### `{package.__name__}.{name}`", getattr(package, name)
    if name in ALIASES:
        return [heading, code_block(alias_text(name)), module_definitions(ALIASES[name])[name].doc or NO_DOCSTRING]
    if inspect.isclass(value):
        return [heading, *class_entry(name, value)]
    return [heading, *function_entry(name, definition_of(value))]


def reference():
    """Returns the text of api.md."""
    public = {name for package in PACKAGES for name in package.__all__}
    grouped = {name for group in GROUPS for name in group.names.split()}
    if public != grouped:
        missing, unknown = sorted(public - grouped), sorted(grouped - public)
        raise ValueError(f"Correct GROUPS in docs/api_reference.py. In no group: {missing}. Not public: {unknown}.")
    paragraphs = [INTRODUCTION, code_block("\n".join(alias_text(name) for name in ALIASES if name not in public))]
    for group in GROUPS:
        paragraphs += [f"## {group.title}", group.introduction]
        for name in group.names.split():
            paragraphs += entry(name)
    return "\n\n".join(filter(None, paragraphs)) + "\n"
