"""A real model of 1.5 MB, for the real runtime. A token is a byte, and only the last one counts.

It says "Hé!", as text or inside a JSON string. Where a grammar forbids that, it closes what is open.
"""

import json
from itertools import pairwise

import numpy
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SIZE = 288  # Room for a dimension per token.
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}assistant>"


def build(folder, *, endless=False, window=4096):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    vocabulary = tokenizer.get_vocab_size()

    scores = numpy.zeros((vocabulary, SIZE))  # Of each token, after each token.
    scores[tokenizer.encode('"}]7').ids] = [[0.4], [0.3], [0.2], [0.1]]
    for text in (">H", '"H', "Hé!H" if endless else "Hé!<|end|>"):
        for last, following in pairwise(tokenizer.encode(text).ids):
            scores[following, last] = 1
    tensors = {"model.embed_tokens": numpy.eye(vocabulary, SIZE), "lm_head": scores}
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        tensors[f"model.{name}"] = numpy.ones(SIZE)
    for name in (
        "self_attn.q",
        "self_attn.k",
        "self_attn.v",
        "self_attn.o",
        "mlp.gate",
        "mlp.up",
        "mlp.down",
    ):
        tensors[f"model.layers.0.{name}_proj"] = numpy.zeros((SIZE, SIZE))

    config = {
        "architectures": ["LlamaForCausalLM"],
        "hidden_act": "silu",
        "hidden_size": SIZE,
        "intermediate_size": SIZE,
        "vocab_size": vocabulary,
        "num_hidden_layers": 1,
        "num_attention_heads": 9,
        "num_key_value_heads": 9,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000,
        "max_position_embeddings": window,
    }
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": TEMPLATE, "eos_token": "<|end|>"})
    )
    (folder / "model.safetensors").write_bytes(safetensors(tensors))
    return folder


def safetensors(tensors):
    index, data = {}, b""
    for name, tensor in tensors.items():
        start, data = len(data), data + tensor.astype("<f2").tobytes()
        index[f"{name}.weight"] = {"dtype": "F16", "shape": tensor.shape, "data_offsets": [start, len(data)]}
    header = json.dumps(index).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + data
