"""A BERT embedder to GGUF, for llama.cpp. Its int8 is Q8_0. The packaged builds lack its own converter."""

import gguf
import transformers

from benchmarks.protocol import Conversion


def convert(conversion: Conversion) -> None:
    model = transformers.BertModel.from_pretrained(conversion.source, add_pooling_layer=False)
    writer = gguf.GGUFWriter(conversion.destination / "model.gguf", "bert")
    _add_sizes(writer, model.config)
    _add_vocabulary(writer, transformers.AutoTokenizer.from_pretrained(conversion.source))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, model.config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        name, values = names.get_name(key, try_suffixes=(".weight", ".bias")), parameter.detach().numpy()
        is_product = values.ndim == 2 and name.startswith("blk.")
        kind = gguf.GGMLQuantizationType["Q8_0" if is_product and conversion.precision == "int8" else "F32"]
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_sizes(writer: gguf.GGUFWriter, config: transformers.BertConfig) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_eps(config.layer_norm_eps)
    writer.add_token_type_count(config.type_vocab_size)
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)


def _add_vocabulary(writer: gguf.GGUFWriter, tokenizer: transformers.BertTokenizerFast) -> None:
    """llama.cpp marks the pieces that start a word, where WordPiece marks those that do not."""
    pieces, special = tokenizer.convert_ids_to_tokens(range(len(tokenizer))), set(tokenizer.all_special_tokens)
    marked = [piece if piece in special else piece[2:] if piece[:2] == "##" else f"\u2581{piece}" for piece in pieces]
    writer.add_tokenizer_model("bert")
    writer.add_token_list(marked)
    writer.add_token_types([gguf.TokenType["CONTROL" if piece in special else "NORMAL"] for piece in pieces])
    writer.add_bos_token_id(tokenizer.cls_token_id)
    writer.add_sep_token_id(tokenizer.sep_token_id)
    writer.add_unk_token_id(tokenizer.unk_token_id)
    writer.add_pad_token_id(tokenizer.pad_token_id)
