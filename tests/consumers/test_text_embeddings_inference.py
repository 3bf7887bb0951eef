"""The default folder, read as the ONNX backend of text-embeddings-inference reads it.

The server itself is not run. These are the files, keys, inputs and outputs that its source names.
"""

import json

import numpy as np
import onnxruntime
import pytest
import tokenizers
from consumer_kit import MINILM, TEXTS, assert_close
from sentence_transformers import SentenceTransformer


@pytest.mark.quick
def test_an_embedder(exported):
    folder = exported(MINILM)
    config = json.loads((folder / "config.json").read_text())
    assert {"hidden_size", "num_hidden_layers", "max_position_embeddings"} <= config.keys()
    assert json.loads((folder / "1_Pooling/config.json").read_text())["pooling_mode_mean_tokens"]
    assert json.loads((folder / "sentence_bert_config.json").read_text())["max_seq_length"]
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding(pad_id=config["pad_token_id"])
    rows = tokenizer.encode_batch(TEXTS)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feeds = {name: np.array([getattr(row, x) for row in rows]) for name, x in fields.items()}
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    sentences, tokens = session.run(["sentence_embedding", "last_hidden_state"], feeds)
    model = SentenceTransformer(MINILM)
    assert_close(sentences, model.encode(TEXTS))
    assert_close(tokens[0], model.encode(TEXTS[0], output_value="token_embeddings"))
