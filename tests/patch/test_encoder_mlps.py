"""Both layers of an encoder's MLP are one fusion, also where they belong to two submodules."""

import pytest
from written import WIDTH, assert_same, data, filled, written

from fusewise._patching.fusions import mlp

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 24}
OF_WHISPER = {"d_model": WIDTH, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
OF_WHISPER |= {"encoder_layers": 1, "decoder_layers": 1, "dropout": 0.1}
LAYERS = {
    "Bert": ("BertLayer", SIZES),
    "Roberta": ("RobertaLayer", SIZES),
    "DistilBert": ("TransformerBlock", {"dim": WIDTH, "n_layers": 1, "n_heads": 2}),
    "ViT": ("ViTLayer", SIZES | {"hidden_dropout_prob": 0.1}),
    "SiglipVision": ("SiglipEncoderLayer", SIZES),
    "CLIPVision": ("CLIPEncoderLayer", SIZES),
    "Whisper": ("WhisperEncoderLayer", OF_WHISPER),
}


@pytest.mark.parametrize("family", LAYERS)
def test_in_training_with_dropout(family, monkeypatch):
    name, options = LAYERS[family]
    config = getattr(transformers, f"{family}Config")(**options)
    model = getattr(transformers, f"{family}Model")(config).train()
    layer = filled(next(m for m in model.modules() if type(m).__name__ == name))
    for name, parameter in layer.named_parameters():  # That gradient is only rounding error.
        parameter.requires_grad_(not name.endswith(("key.bias", "k_proj.bias", "k_lin.bias")))
    module = written("y = self.layer(x, None)\nreturn y[0] if type(y) is tuple else y", layer=layer)

    # The fusion refuses a CPU, so only its check of the second layer shows that it was asked.
    asked, are_floats = [], mlp.are_floats
    monkeypatch.setattr(mlp, "are_floats", lambda *t: asked.append(t[1].shape) or are_floats(*t))
    ops = assert_same(module, data(1))
    second, first = asked[:2]
    assert second[0] == WIDTH and first == second[::-1]
    assert ops["bias_act"] == 1 and ops["add_layer_norm"] + ops["_dropout_add_layer_norm"] >= 1
