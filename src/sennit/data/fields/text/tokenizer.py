"""A model's tokenizer, without importing transformers on every start, which takes two seconds.

transformers loads it once, so that all of its rules apply, and the result is kept in the cache. A Tokenizer
holds its files in memory, so the cache may be cleared while it is in use.
"""

import json
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import tokenizers

from sennit.data import cache
from sennit.data.io import storage
from sennit.errors import SennitError, first_line
from sennit.hashing import code_digest, digest, file_digest
from sennit.padding import give_pad_token

_FACTS = "sennit_tokenizer.json"
_SPECIAL = ("pad", "unk", "cls", "sep", "mask", "bos", "eos")
_NO_LIMIT = 1_000_000
_COUNTED_AT_ONCE = 1 << 16
_BETWEEN_WORDS = re.compile(r"[ \t\n\r!-/:-@\[-`{-~\u4e00-\u9fff]")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        """Where it was read from, which may be gone since."""
        files = [file for file in folder.rglob("*") if file.is_file() and _is_the_tokenizers(file.relative_to(folder))]
        self._files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
        facts = json.loads((folder / _FACTS).read_text())  # Last, so that it fails if the folder went meanwhile.
        self.ids: dict[str, Any] = facts["ids"]
        """The id of each special token by its role, or None."""
        self.pad_id: int = facts["ids"]["pad"]
        self.has_type_ids: bool = facts["type_ids"]
        self.max_length: int | None = facts["max_length"]
        self.truncation_side: Literal["left", "right"] = facts.get("truncation_side", "right")
        self.repairs: list[str] = facts["repairs"]
        self.fingerprint: str = facts["fingerprint"]

    @classmethod
    def load(cls, source: Any, added: Iterable[str] = ()) -> "Tokenizer":
        """Takes a hub name, a folder or a transformers tokenizer, with `added` as new tokens."""
        added = list(added)
        if isinstance(source, str) and (Path(source) / _FACTS).is_file() and not added:
            return cls(Path(source))
        if not isinstance(source, str):
            return cls._of_object(getattr(source, "tokenizer", source), added)
        files = _local_files(source)
        if not files:
            _from_pretrained(source)
            files = _local_files(source)
        key = digest(source, files, added, version("transformers"), code_digest(cls))
        return cache.opened("tokenizer", key, lambda folder: _write(_from_pretrained(source), added, folder), cls)

    @classmethod
    def _of_object(cls, tokenizer: Any, added: list[str]) -> "Tokenizer":
        if not hasattr(tokenizer, "backend_tokenizer") and getattr(tokenizer, "name_or_path", None):
            same = _from_pretrained(tokenizer.name_or_path)
            tokenizer = same if same.get_vocab() == tokenizer.get_vocab() else tokenizer
        with tempfile.TemporaryDirectory() as scratch:
            _write(tokenizer, added, Path(scratch))
            key = digest(sorted(file_digest(file) for file in Path(scratch).iterdir() if file.is_file()))
            return cache.opened("tokenizer", key, lambda out: shutil.copytree(scratch, out, dirs_exist_ok=True), cls)

    @classmethod
    def of_words(cls, counts: Counter[str], size: int) -> "Tokenizer":
        """Returns a BERT-style tokenizer of the most frequent words, which spells out the others."""
        special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        letters = sorted({letter for word in counts for letter in word})
        words = sorted(counts, key=lambda word: (-counts[word], word))[:size]
        tokens = dict.fromkeys([*special, *letters, *(f"##{letter}" for letter in letters), *words])
        vocabulary = {token: number for number, token in enumerate(tokens)}

        def write(folder: Path) -> None:
            backend = _word_splitter(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
            backend.add_special_tokens(special)
            backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
            backend.decoder = tokenizers.decoders.WordPiece()
            backend.save(str(folder / "tokenizer.json"))
            (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer"}))
            _write_facts(folder, dict(zip(_SPECIAL, [0, 1, 2, 3, 4, None, None], strict=True)), True, None, [])

        return cache.opened("tokenizer", digest(vocabulary, code_digest(cls)), write, cls)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("whole", "full")}

    def backend(self, max_length: int | None = None, side: str = "right") -> tokenizers.Tokenizer:
        """Returns a copy that pads nothing, and cuts the longer side of a pair to `max_length`."""
        backend = tokenizers.Tokenizer.from_buffer(self._files["tokenizer.json"])
        backend.no_padding()
        backend.enable_truncation(max_length, direction=side) if max_length else backend.no_truncation()
        return backend

    @cached_property
    def whole(self) -> tokenizers.Tokenizer:
        """The backend that cuts nothing."""
        return self.backend()

    @property
    def vocab_size(self) -> int:
        return self.whole.get_vocab_size()

    @cached_property
    def special_ids(self) -> frozenset[int]:
        added = self.whole.get_added_tokens_decoder()
        return frozenset(number for number, token in added.items() if token.special)

    @cached_property
    def full(self) -> Any:
        """The transformers tokenizer, for chat templates."""
        with tempfile.TemporaryDirectory() as scratch:
            self.save(Path(scratch))
            return _from_pretrained(scratch)

    def save(self, folder: Path) -> None:
        for name, content in self._files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


def _is_the_tokenizers(file: Path) -> bool:
    """The cache keeps records of its own in an entry."""
    return file.name != "manifest.json" and not any(part.startswith(".") for part in file.parts)


def count_words(texts: Iterable[str]) -> Counter[str]:
    splitter = _word_splitter(tokenizers.models.WordPiece())
    normalise, split = splitter.normalizer.normalize_str, splitter.pre_tokenizer.pre_tokenize_str
    return Counter(word for text in texts for chunk in _chunks(text) for word, _ in split(normalise(chunk)))


def _chunks(text: str) -> Iterator[str]:
    """Yields a long text in parts that end between words, since splitting it whole takes a hundred times its size."""
    start = 0
    while border := _BETWEEN_WORDS.search(text, start + _COUNTED_AT_ONCE):
        yield text[start : border.start()]
        start = border.start()
    yield text[start:]


def _word_splitter(model: Any) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = tokenizers.normalizers.BertNormalizer()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    return backend


def _local_files(name: str) -> list[tuple[str, str]]:
    folder = Path(name)
    if not folder.is_dir():
        from huggingface_hub import try_to_load_from_cache

        try:
            found = [try_to_load_from_cache(name, file) for file in ("tokenizer_config.json", "tokenizer.json")]
        except ValueError:  # Not a hub name, which loading will explain.
            return []
        return [(Path(file).parent.name, storage.stamp(file)) for file in found if isinstance(file, str)]
    small = (file for file in sorted(folder.iterdir()) if file.suffix in (".json", ".txt", ".model", ".jinja"))
    return [(file.name, storage.stamp(str(file))) for file in small]


def _from_pretrained(name: str) -> Any:
    from transformers import AutoTokenizer

    fix = "give a hub name or a folder that has a tokenizer, as the field's `tokenizer`."
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokenizer = tokenizer if hasattr(tokenizer, "backend_tokenizer") else _with_backend(tokenizer)
    except Exception as error:  # The hub, the network and each tokenizer class fail in their own ways.
        message = f'the tokenizer of "{name}" cannot be loaded: {first_line(error)}.'
        raise SennitError("tokenizer-missing", message, fix) from error
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # What transformers makes of a folder without one.
        raise SennitError("tokenizer-missing", f'"{name}" holds no tokenizer.', fix)
    return tokenizer


def _with_backend(plain: Any) -> Any:
    """Gives a backend to a tokenizer that transformers has in Python alone, from the checkpoint's tokenizer.json."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(plain.name_or_path)
    if hasattr(plain, "remove_punctuation"):  # SigLIP was trained without any, and its file lets these three through.
        backend, rest = tokenizer.backend_tokenizer, tokenizers.normalizers.Replace(tokenizers.Regex("[/<>]"), "")
        backend.normalizer = tokenizers.normalizers.Sequence([rest, backend.normalizer])
    return tokenizer


def _write(tokenizer: Any, added: list[str], folder: Path) -> None:
    if not hasattr(tokenizer, "backend_tokenizer"):
        message = f"{type(tokenizer).__name__} is not a transformers tokenizer with a tokenizer.json."
        raise SennitError("tokenizer-missing", message, "give a name, a folder or an AutoTokenizer.")
    tokenizer.add_tokens(added)
    repairs = give_pad_token(tokenizer)
    if tokenizer.truncation_side == "left" or "truncation_side" in tokenizer.init_kwargs:
        tokenizer.init_kwargs["truncation_side"] = tokenizer.truncation_side  # Only what is in there is saved.
    tokenizer.save_pretrained(folder)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    ids = {role: getattr(tokenizer, f"{role}_token_id", None) for role in _SPECIAL}
    limit = tokenizer.model_max_length if tokenizer.model_max_length < _NO_LIMIT else None
    _write_facts(
        folder, ids, "token_type_ids" in tokenizer.model_input_names, limit, repairs, tokenizer.truncation_side
    )


def _write_facts(
    folder: Path, ids: dict[str, Any], type_ids: bool, limit: int | None, repairs: list[str], side: str = "right"
) -> None:
    files = [file for file in sorted(folder.iterdir()) if file.is_file() and _is_the_tokenizers(Path(file.name))]
    fingerprint = digest(list(map(file_digest, files)))
    facts = {"ids": ids, "type_ids": type_ids, "max_length": limit, "repairs": repairs, "fingerprint": fingerprint}
    (folder / _FACTS).write_text(json.dumps(facts | {"truncation_side": side}))
