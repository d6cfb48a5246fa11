"""Writes a Llama in llama.cpp's format, with its matrices in the dtype that they have."""

import json

import gguf
import torch
from safetensors.torch import load_file


def save_gguf(folder, path):
    config = json.loads((folder / "config.json").read_text())
    vocabulary = json.loads((folder / "tokenizer.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    tokens = sorted(vocabulary["model"]["vocab"], key=vocabulary["model"]["vocab"].get)
    tokens += [f"<|unused {number}|>" for number in range(config["vocab_size"] - len(tokens))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if "<|" in each else gguf.TokenType.NORMAL for each in tokens])
    writer.add_token_merges([" ".join(pair) for pair in vocabulary["model"]["merges"]])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template((folder / "chat_template.jinja").read_text())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbours, where transformers rotates a head's two halves.
            halves = weights.reshape(-1, 2, config["head_dim"] // 2, config["hidden_size"])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        weights, raw = weights.float() if weights.ndim == 1 else weights, None
        if weights.dtype == torch.bfloat16:  # numpy has no such type.
            weights, raw = weights.view(torch.uint8), gguf.GGMLQuantizationType.BF16
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights.numpy(), raw_dtype=raw)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
