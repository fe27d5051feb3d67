"""Resolves a model's tokenizer files into one `tokenizers` pipeline that needs nothing else.

A tokenizer_config.json can override almost anything in the other files, by rules that differ from class to class.
Wherever there is one, `transformers` therefore reads the folder.
"""

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from model_modifier.errors import RefusalError, first_line
from model_modifier.model.stored import names_a_graph_file
from model_modifier.model.text_files import read_json, read_text

BERT_MAX_LENGTH = 512
UNKNOWN_LENGTH = 1e9  # transformers writes 1e30.
PIPELINE_FILE, CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
_VOCABULARIES = ("vocab.txt", "assets/vocab.txt", "assets.extra/vocab.txt")
_FILES = (PIPELINE_FILE, *_VOCABULARIES, CONFIG_FILE)
_PAD_TOKENS = ("<pad>", "[PAD]")  # MPNet has both, and pads with the first.


def has_tokenizer(model: Path) -> bool:
    return any(((model if model.is_dir() else model.parent) / name).is_file() for name in _FILES)


def complete_tokenizer(path: Path, lower_case: bool | None = None) -> tokenizers.Tokenizer:
    """From a tokenizer.json or a WordPiece vocabulary, or from a model that has a tokenizer beside it.

    The result cuts and pads: `truncation["max_length"]` is the model's limit, and `to_str()` a whole tokenizer.json.
    A vocabulary does not say whether to lower-case. Unless `lower_case` or a tokenizer_config.json does, text is
    lower-cased if the vocabulary has no capitals.
    """
    file = _find_file(path, _FILES if lower_case is None else _VOCABULARIES)
    if file.suffix == ".json" and lower_case is not None:
        raise RefusalError(f"{file} decides about lower case itself: leave that option out, or give a vocab.txt")
    if file.with_name(CONFIG_FILE).is_file():
        return from_transformers(read_by_transformers(file, lower_case))
    if file.suffix != ".json":
        return completed(_word_piece(file, lower_case))
    text = read_text(file)
    try:
        return completed(tokenizers.Tokenizer.from_str(text))
    except Exception as error:  # tokenizers raises nothing more specific
        raise RefusalError(f"{file} is not a tokenizer: {error}") from error


def from_transformers(tokenizer: Any) -> tokenizers.Tokenizer:
    limit = tokenizer.model_max_length if tokenizer.model_max_length < UNKNOWN_LENGTH else BERT_MAX_LENGTH
    sides = tokenizer.truncation_side, tokenizer.padding_side
    return completed(tokenizer.backend_tokenizer, int(limit), tokenizer.pad_token, sides)


def completed(
    pipeline: tokenizers.Tokenizer,
    max_length: int = BERT_MAX_LENGTH,
    pad_token: str | None = None,
    sides: Sequence[str] = (),
) -> tokenizers.Tokenizer:
    """A copy that cuts and pads, on these `sides`. A stored length is only that of the last call before saving."""
    stored = pipeline.truncation or {}, pipeline.padding or {}
    cut_side, pad_side = sides or (settings.get("direction", "right") for settings in stored)
    candidates = (token for token in (pad_token, stored[1].get("pad_token"), *_PAD_TOKENS) if token)
    pad_id = next((found for found in map(pipeline.token_to_id, candidates) if found is not None), 0)
    copy = tokenizers.Tokenizer.from_str(pipeline.to_str())
    copy.encode_special_tokens = pipeline.encode_special_tokens
    copy.enable_truncation(max_length, direction=cut_side)
    copy.enable_padding(direction=pad_side, pad_id=pad_id, pad_token=pipeline.id_to_token(pad_id) or "")
    return copy


def _find_file(path: Path, names: Sequence[str]) -> Path:
    if not path.exists():
        raise RefusalError(f"{path} does not exist")
    if path.is_file() and not names_a_graph_file(path):
        return path
    folder = path if path.is_dir() else path.parent
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise RefusalError(f"{folder} has none of {', '.join(names)}: copy the model's there, or name it with a flag")


def read_by_transformers(file: Path, lower_case: bool | None = None, save_into: Path | None = None) -> Any:
    """Shows `transformers` a folder in which `file`, whatever its name, is the one that it reads."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    import transformers

    config = read_json(file.with_name(CONFIG_FILE)) if file.with_name(CONFIG_FILE).is_file() else {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if file.suffix != ".json":
            (folder / "vocab.txt").write_text("\n".join(_vocabulary(file)) + "\n", encoding="utf-8")
        elif file.name != CONFIG_FILE:
            (folder / PIPELINE_FILE).write_text(read_text(file), encoding="utf-8")
        for entry in file.parent.iterdir():
            if entry.name not in (PIPELINE_FILE, CONFIG_FILE) and not (folder / entry.name).exists():
                (folder / entry.name).symlink_to(entry.absolute())
        try:
            config |= {} if lower_case is None else {"do_lower_case": lower_case}
            (folder / CONFIG_FILE).write_text(json.dumps(_readable_config(config, folder, transformers)))
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            if not tokenizer.is_fast:
                raise ValueError(f"{type(tokenizer).__name__} runs only in Python")
            tokenizer.backend_tokenizer.to_str()  # Fails if one of its steps is Python code.
            if save_into:
                tokenizer.save_pretrained(save_into)
        except Exception as error:  # Any of several libraries may fail, on any of several files.
            raise RefusalError(
                f"cannot read the tokenizer in {file.parent} ({first_line(error)}): give the model's tokenizer.json"
            ) from error
    return tokenizer


def plain_config(config: dict[str, Any], pipeline: str) -> dict[str, Any]:
    """The config with which `transformers` takes a tokenizer.json of this content as it is."""
    adds_space = (json.loads(pipeline).get("pre_tokenizer") or {}).get("add_prefix_space", False)
    return config | {"tokenizer_class": "PreTrainedTokenizerFast", "add_prefix_space": adds_space}


def _readable_config(config: dict[str, Any], folder: Path, transformers: Any) -> dict[str, Any]:
    """Names a class that this `transformers` has. A repository's own code is never run."""
    config = {name: value for name, value in config.items() if name != "auto_map"}
    # Version 5 leaves out the settings that its tokenizer.json holds, and most classes of version 4 would reset those.
    is_newer = config.pop("backend", None) == "tokenizers" and transformers.__version__.startswith("4.")
    is_newer = is_newer and "tokenize_chinese_chars" not in config  # BERT's keeps them all.
    if isinstance(config.get("extra_special_tokens"), list):  # Version 4 has another name for this list.
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    model = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    named = config.get("tokenizer_class") or model.get("tokenizer_class")
    is_known = hasattr(transformers, named) if named else model.get("model_type") in transformers.CONFIG_MAPPING
    if (folder / PIPELINE_FILE).is_file() and (is_newer or not is_known):
        return plain_config(config, read_text(folder / PIPELINE_FILE))
    return config if named or is_known else config | {"tokenizer_class": "BertTokenizer"}


def _vocabulary(file: Path) -> list[str]:
    tokens = [token.strip() for token in read_text(file).removesuffix("\n").split("\n")]
    if not {"[UNK]", "<unk>"} & set(tokens):
        raise RefusalError(f"{file} is not a BERT vocabulary, with one token a line: it has no [UNK]")
    return tokens


def _word_piece(file: Path, lower_case: bool | None) -> tokenizers.Tokenizer:
    vocabulary = {token: index for index, token in enumerate(_vocabulary(file))}
    if missing := [token for token in ("[UNK]", "[CLS]", "[SEP]") if token not in vocabulary]:
        raise RefusalError(f"{file} is not a BERT vocabulary, with one token a line: it has no {missing[0]}")
    if lower_case is None:
        lower_case = not any(token.isascii() and token.istitle() and token.isalpha() for token in vocabulary)
    return tokenizers.Tokenizer.from_str(tokenizers.BertWordPieceTokenizer(vocabulary, lowercase=lower_case).to_str())
