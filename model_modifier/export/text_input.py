"""Gives an export the tokenizer of its source, with the length, the casing and the prompt that the model expects."""

import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import tokenizers
from tokenizers import normalizers

from model_modifier.errors import RefusalError
from model_modifier.export.sentence_transformers_modules import TRANSFORMER_FILE
from model_modifier.export.source import Source
from model_modifier.model.text_files import read_json
from model_modifier.model.tokenizer import (
    BERT_MAX_LENGTH,
    CONFIG_FILE,
    PIPELINE_FILE,
    UNKNOWN_LENGTH,
    from_transformers,
    plain_config,
    read_by_transformers,
)

_VOCABULARIES = (PIPELINE_FILE, "vocab.*", "*.model")
_SETTINGS = (CONFIG_FILE, "special_tokens_map.json", "added_tokens.json", "merges.txt", "bpe.codes")
_PROBES = ["Hello world.", "über 12 Äpfel", "(a) b", "天气很好"]


@dataclass(frozen=True)
class TextInput:
    """What pooling must know of the tokenizer. `prompt_tokens` counts the special tokens before the prompt too."""

    pads_left: bool = False
    prompt_tokens: int = 0


def write_tokenizer(source: Source, prompt: str, folder: Path) -> TextInput:
    """Writes a tokenizer.json that is right by itself, and the files from which `transformers` makes the same."""
    if not _files(source, _VOCABULARIES):
        return TextInput()
    file = source.folder / PIPELINE_FILE
    settings = source.settings(TRANSFORMER_FILE)
    try:
        tokenizer = read_by_transformers(file if file.is_file() else file.with_name(CONFIG_FILE), save_into=folder)
    except RefusalError as error:
        if prompt or settings.get("do_lower_case"):
            raise
        print(f"note: the export gets the tokenizer's files as they are; {error}", file=sys.stderr)
        for file in _files(source, (*_VOCABULARIES, *_SETTINGS)):
            shutil.copyfile(file, folder / file.name)
        return TextInput()
    tokenizer.model_max_length = settings.get("max_seq_length") or _length_limit(source, tokenizer.model_max_length)
    pipeline = from_transformers(tokenizer)
    config = read_json(folder / CONFIG_FILE) | {"model_max_length": tokenizer.model_max_length}
    if settings.get("do_lower_case"):
        _normalize_first(pipeline, normalizers.Lowercase())
    prompt_tokens = 0
    if prompt:
        pipeline, prompt_tokens = _with_prompt(pipeline, prompt)
    if prompt or settings.get("do_lower_case"):  # The tokenizer's own class would undo these.
        config = plain_config(config | {"model_input_names": tokenizer.model_input_names}, pipeline.to_str())
    pipeline.save(str(folder / PIPELINE_FILE))
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
    return TextInput(tokenizer.padding_side == "left", prompt_tokens)


def _files(source: Source, patterns: tuple[str, ...]) -> list[Path]:
    return [file for pattern in patterns for file in source.folder.glob(pattern)]


def _length_limit(source: Source, stated: float) -> int:
    positions = max(source.settings("config.json").get("max_position_embeddings") or 0, 0)
    if stated < UNKNOWN_LENGTH:
        return int(min(stated, positions or stated))
    return positions - 2 * (positions % 128 == 2) or BERT_MAX_LENGTH  # RoBERTa and its kin reserve two positions.


def _normalize_first(pipeline: tokenizers.Tokenizer, first: normalizers.Normalizer) -> None:
    pipeline.normalizer = normalizers.Sequence([first, pipeline.normalizer]) if pipeline.normalizer else first


def _with_prompt(pipeline: tokenizers.Tokenizer, prompt: str) -> tuple[tokenizers.Tokenizer, int]:
    """The prompt's tokens join the special tokens before the text. Its last space may belong to the text's first."""
    expected = [pipeline.encode(prompt + text).ids for text in _PROBES]
    for fixed, moves_space in ((prompt.rstrip(" "), False), (prompt.rstrip(" "), True), (prompt, False)):
        encoding = pipeline.encode(fixed)
        end = max((position + 1 for position, owner in enumerate(encoding.sequence_ids) if owner == 0), default=0)
        parts = {"prompt": encoding.ids[:end], "end": encoding.ids[end:]}
        specials = [
            {"id": name, "ids": ids, "tokens": [*map(pipeline.id_to_token, ids)]} for name, ids in parts.items()
        ]
        candidate = tokenizers.Tokenizer.from_str(pipeline.to_str())
        candidate.post_processor = tokenizers.processors.TemplateProcessing(
            "prompt $A end", "prompt $A end $B:1 end:1", specials
        )
        if moves_space:
            _normalize_first(candidate, normalizers.Prepend(" "))
        if [candidate.encode(text).ids for text in _PROBES] == expected:
            whole = pipeline.encode(prompt)
            return candidate, len(whole) - whole.special_tokens_mask[-1]
    raise RefusalError(f"the prompt {prompt!r} merges with the text after it: export without it, and add it yourself")
