"""Saves DeBERTa-v3-base with random weights into the folder that is its argument. It runs among the peers."""

import sys

import torch
import transformers

if __name__ == "__main__":
    torch.manual_seed(0)
    config = transformers.DebertaV2Config(
        vocab_size=128100,
        hidden_size=768,
        num_hidden_layers=12,
        num_attention_heads=12,
        intermediate_size=3072,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
        norm_rel_ebd="layer_norm",
        position_biased_input=False,
    )
    transformers.DebertaV2Model(config).save_pretrained(sys.argv[1])
    transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased").save_pretrained(sys.argv[1])
