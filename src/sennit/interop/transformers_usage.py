"""The usage example in the model card of an export for transformers or peft."""

import json
from pathlib import Path

from sennit.interop.adapter_base import QUANTIZATION
from sennit.interop.export_probes import Reference
from sennit.interop.model_card import code_block

_TEXT = 'AutoTokenizer.from_pretrained(folder)(["Some text."], padding={padding}, truncation=True, return_tensors="pt")'
_PICTURE = 'AutoImageProcessor.from_pretrained(folder)({pictures}, return_tensors="pt")'
_OPENED = 'Image.open("picture.jpg").convert("RGB")'
_GENERATE = """\
output = model.generate(**inputs, max_new_tokens=50)
print(tokenizer.decode(output[0{new}], skip_special_tokens=True))"""
_CHAT = """\
messages = [{{"role": "user", "content": {content}}}]
inputs = tokenizer.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
)"""


def transformers_usage(folder: Path, reference: Reference) -> str:
    body = "\n".join([*_loading(reference), *_running(folder, reference.auto_class)])
    classes = [name for name in ("AutoConfig", "AutoImageProcessor", "AutoProcessor", "AutoTokenizer") if name in body]
    classes += ["BitsAndBytesConfig"] * ("BitsAndBytesConfig" in body)
    imports = {
        "json.": "import json",
        "torch.": "import torch",
        "PeftModel": "from peft import PeftModel",
        "Image.open": "from PIL import Image",
        "": f"from transformers import {', '.join(sorted([*classes, reference.auto_class]))}",
    }
    head = "\n".join(line for word, line in imports.items() if word in body)
    return "Run this in the folder.\n\n" + code_block("python", f"{head}\n\n{body}")


def _loading(reference: Reference) -> list[str]:
    auto, base = reference.auto_class, reference.base
    if not base:
        return ['folder = "."', f"model = {auto}.from_pretrained(folder)"]
    options = f"config=AutoConfig.from_pretrained(folder), ignore_mismatched_sizes=True, dtype={base.dtype}"
    if base.quantization:
        options += f', quantization_config=BitsAndBytesConfig(**json.load(open("{QUANTIZATION}")))'
    return [
        'folder = "."',
        f"base = {auto}.from_pretrained(\n    {json.dumps(base.name)}, {options}\n)",
        "model = PeftModel.from_pretrained(base, folder)",
    ]


def _running(folder: Path, auto_class: str) -> list[str]:
    if auto_class == "AutoModelForImageTextToText":
        chat = _CHAT.format(content='[{"type": "text", "text": "Hello."}]')
        generate = _GENERATE.format(new=', inputs["input_ids"].shape[1] :')
        return ["tokenizer = AutoProcessor.from_pretrained(folder)", chat, generate]
    if auto_class in ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM"):
        is_causal = auto_class == "AutoModelForCausalLM"
        is_chat = is_causal and (folder / "chat_template.jinja").is_file()
        inputs = _CHAT.format(content='"Hello."') if is_chat else 'inputs = tokenizer("Hello.", return_tensors="pt")'
        generate = _GENERATE.format(new=', inputs["input_ids"].shape[1] :' if is_causal else "")
        return ["tokenizer = AutoTokenizer.from_pretrained(folder)", inputs, generate]
    config = json.loads((folder / "config.json").read_bytes())
    lines = ["inputs = {}"]
    if (folder / "tokenizer_config.json").is_file():
        padding = '"max_length"' if config["model_type"].startswith("siglip") else "True"
        lines.append(f"inputs |= {_TEXT.format(padding=padding)}")
    if (folder / "preprocessor_config.json").is_file():
        frames = " * model.config.num_frames" if auto_class == "AutoModelForVideoClassification" else ""
        lines.append(f"inputs |= {_PICTURE.format(pictures=f'[{_OPENED}]{frames}')}")
    return [
        *lines,
        "print(model(**inputs).logits_per_image)" if auto_class == "AutoModel" else "print(model(**inputs)[0])",
    ]
