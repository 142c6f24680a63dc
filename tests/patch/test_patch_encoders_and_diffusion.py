"""Whole encoders, vision and diffusion transformers: the same numbers, and fused blocks."""

import contextlib
import copy
import importlib

import pytest
import torch
from encoder_and_diffusion_models import (
    DIFFUSION,
    ENCODERS,
    assert_same_model,
    aten_calls_in_blocks,
    distance,
    inputs_of,
    output,
    tiny_model,
    training_step,
)
from patched_runs import assert_same_gradients
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusewise
from support.model_checks import FusedCalls, assert_close, randn
from support.tiny_models import HIDDEN, patched_copy, randomize

BF16 = torch.bfloat16
# Two runs that round in different places have errors of about the same size, but not equal ones.
NOISE = 1.25


@pytest.fixture(autouse=True)
def float32_convolutions():
    with torch.backends.cudnn.flags(enabled=False):
        yield


@pytest.fixture
def diffusers():
    return pytest.importorskip("diffusers")


@pytest.mark.parametrize("family", ENCODERS + DIFFUSION)
def test_float32(device, family):
    model = tiny_model(family, device)
    assert assert_same_model(patched_copy(model), model, inputs_of(family, device))


@pytest.fixture
def no_cudnn_attention():
    """At these sizes its backward gives NaN now and then, in the unpatched models too."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


@pytest.mark.usefixtures("no_cudnn_attention")
@pytest.mark.parametrize("mode", ["bfloat16", "autocast"])
@pytest.mark.parametrize("family", ENCODERS + DIFFUSION)
def test_16_bits_have_the_same_dtypes_and_no_more_error(device, family, mode):
    exact = tiny_model(family, device).to(BF16).float()
    # Dropout's mask may depend on the dtype.
    for module in exact.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name in ("dropout", "attention_dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    dtype = BF16 if mode == "bfloat16" else torch.float32
    model, inputs = copy.deepcopy(exact).to(dtype), inputs_of(family, device, dtype)
    widened = {k: v.float() if getattr(v, "dtype", 0) is BF16 else v for k, v in inputs.items()}
    truth = flat(training_step(exact, widened))

    def errors_and_dtypes(model):
        def context():
            return torch.autocast(device, BF16, enabled=mode == "autocast")

        y, gradient = flat(training_step(model, inputs, context))
        with torch.no_grad(), context():
            served = output(model.eval(), inputs)
        pairs = (y, truth[0]), (served, truth[0]), (gradient, truth[1])
        return [distance(*pair) for pair in pairs], [found.dtype for found, _ in pairs]

    (found, dtypes), (expected, their_dtypes) = map(errors_and_dtypes, (patched_copy(model), model))
    assert dtypes == their_dtypes
    assert all(a <= NOISE * b for a, b in zip(found, expected, strict=True)), (found, expected)


def flat(step):
    y, gradients = step
    return y, torch.cat([grad.flatten() for grad in gradients.values()])


@pytest.mark.parametrize("family", ENCODERS + DIFFUSION)
def test_every_module_returns_the_same_dtype_under_autocast(device, family):
    def dtypes(model, name):
        def note(module, args, y):
            seen.append([t.dtype for t in (y if type(y) is tuple else [y]) if torch.is_tensor(t)])

        # Hooks on leaves would undo the fusions.
        seen = []
        for module in model.modules():
            if next(module.children(), None) is not None:
                module.register_forward_hook(note)
        with torch.autocast(device, BF16):
            output(model, inputs_of(name, device))
        return seen

    model = tiny_model(family, device)
    assert dtypes(patched_copy(model), family) == dtypes(model, family)


NEVER = {"native_layer_norm", "_fused_rms_norm", "rsqrt", "gelu", "silu", "sigmoid", "tanh", "pow"}
ARITHMETIC = {"mul", "neg", "sub", "stack", "copy_", "_to_copy", "add"}
# What may be left in two layers: adds whose norm is in another module, and sums of small tables.
LEFT = {
    **{family: {"add": 2} for family in ("modernbert", "gpt2", "vit", "timm")},
    "clip": {"add": 4},
    "wan": {"add": 4, "_to_copy": 2},
    "sd3": {"add": 6},
    "qwen-image": {"add": 8},
}


@pytest.mark.parametrize("training", [False, True], ids=["inference", "with gradients"])
@pytest.mark.parametrize("family", ENCODERS + DIFFUSION)
def test_blocks_are_fused(device, family, training):
    model, inputs = tiny_model(family, device).to(BF16), inputs_of(family, device, BF16)
    twin = patched_copy(model)
    with torch.set_grad_enabled(training):
        before, calls = (aten_calls_in_blocks(m, inputs) for m in (model, twin))
    assert NEVER & set(before) and not NEVER & set(calls)
    # T5's blocks also compute its position bias.
    if family != "t5":
        allowed = LEFT.get(family, {})
        assert not {op: calls[op] for op in ARITHMETIC if calls[op] > allowed.get(op, 0)}


def both(family, device, when, change):
    """The changed model, and one that was patched before or after the same change."""
    model, twin = tiny_model(family, device), tiny_model(family, device)
    if when == "patched first":
        fusewise.patch(twin)
    for each in (model, twin):
        torch.manual_seed(0)
        change(each)
    if when == "patched last":
        fusewise.patch(twin)
    return twin, model, inputs_of(family, device)


either_order = pytest.mark.parametrize("when", ["patched first", "patched last"])


class Halving:
    """Wraps a stock processor."""

    def __init__(self, inner):
        self.inner = inner

    def __call__(self, attn, x, context=None, mask=None, image_rotary_emb=None):
        y = self.inner(attn, x, context, mask, image_rotary_emb)
        return tuple(part / 2 for part in y) if isinstance(y, tuple) else y / 2


@either_order
@pytest.mark.parametrize("family", ["flux", "wan"])
def test_a_users_processor(device, family, when):
    def change(model):
        model.set_attn_processor({k: Halving(p) for k, p in model.attn_processors.items()})

    assert assert_same_model(*both(family, device, when, change))["layer_norm"]


@either_order
@pytest.mark.parametrize("name", ["AttnProcessor", "AttnProcessor2_0", "SlicedAttnProcessor"])
def test_stock_processors(device, diffusers, name, when):
    def make(patches):
        block = importlib.import_module("diffusers.models.attention").BasicTransformerBlock(
            HIDDEN, 4, 8, attention_bias=True
        )
        randomize(block).to(device)
        if patches and when == "patched first":
            fusewise.patch(block)
        cls = getattr(importlib.import_module("diffusers.models.attention_processor"), name)
        block.attn1.set_processor(cls(2) if "Sliced" in name else cls())
        if patches and when == "patched last":
            fusewise.patch(block)
        return block

    inputs = {"hidden_states": randn(2, 5, HIDDEN, device=device)}
    assert assert_same_model(make(True), make(False), inputs)["gated_act"]


@either_order
@pytest.mark.parametrize("family", ["flux", "wan", "sd3"])
def test_fused_qkv_projections(device, family, when):
    def change(model):
        before = model.attn_processors
        model.fuse_qkv_projections()
        if family == "sd3":
            # diffusers' fused processor fails in the attention that has no text.
            own = {name: p for name, p in before.items() if ".attn2." in name}
            model.set_attn_processor(model.attn_processors | own)

    assert assert_same_model(*both(family, device, when, change))["addcmul"]


@either_order
@pytest.mark.parametrize("family", DIFFUSION)
def test_lora(device, family, when):
    peft = pytest.importorskip("peft")
    names = ["to_q", "to_v", "to_out.0", "net.0.proj", "proj_mlp", "linear"]

    def change(model):
        model.add_adapter(peft.LoraConfig(r=2, target_modules=names, init_lora_weights=False))

    twin, model, inputs = both(family, device, when, change)
    assert assert_same_model(twin, model, inputs)["addcmul"]
    for each in (twin, model):
        each.disable_adapters()
    assert_close(output(twin, inputs), output(model, inputs))


@either_order
@pytest.mark.parametrize("family", DIFFUSION)
def test_gradient_checkpointing(device, family, when):
    twin, model, inputs = both(family, device, when, lambda m: m.enable_gradient_checkpointing())
    assert assert_same_model(twin, model, inputs)["addcmul"]


@either_order
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("flux", "leaf_level"),
        ("wan", "block_level"),
        ("flux", "accelerate"),
        ("wan", "float8 storage"),
    ],
)
def test_offloading(device, family, kind, when):
    accelerate = pytest.importorskip("accelerate")

    def change(model):
        if kind == "accelerate":
            accelerate.cpu_offload(model, torch.device(device))
        elif kind == "float8 storage":
            model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
        else:
            model.enable_group_offload(torch.device(device), "cpu", kind, num_blocks_per_group=1)

    twin, model, inputs = both(family, device, when, change)
    # Backward needs the weights where, and as, forward had them.
    if kind.endswith("level") and device == "cpu":
        assert_same_model(twin, model, inputs)
    with torch.no_grad():
        with FusedCalls() as calls:
            y = output(twin, inputs)
        assert_close(y, output(model, inputs))
    assert calls


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("flux", "transformer_blocks.0"),
        ("wan", "blocks.0"),
        ("timm-scaled", "blocks.0"),
    ],
)
def test_a_block_compiles_to_one_graph(device, family, name):
    torch.compiler.reset()
    model, inputs = tiny_model(family, device), inputs_of(family, device)
    twin = patched_copy(model)
    twin.get_submodule(name).compile(fullgraph=True, backend="aot_eager")
    found, expected = training_step(twin, inputs), training_step(model, inputs)
    assert_close(found[0], expected[0])
    assert_same_gradients(found[1], expected[1])


def test_a_deprecated_name_in_an_unused_branch_gives_no_warning(diffusers, recwarn):
    model = diffusers.Transformer2DModel(1, 8, in_channels=8, norm_num_groups=2)
    recwarn.clear()
    fusewise.patch(model)
    assert not recwarn.list


def test_a_pipeline_gives_the_same_image(device, diffusers):
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2, shift_factor=0.1)
    absent = dict.fromkeys(["text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    pipeline = diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=randomize(vae).to(device),
        transformer=tiny_model("flux", device),
        **absent,
    )
    pipeline.set_progress_bar_config(disable=True)

    def image():
        return pipeline(
            prompt_embeds=randn(1, 5, 12, device=device),
            pooled_prompt_embeds=randn(1, 12, device=device),
            height=8,
            width=8,
            num_inference_steps=2,
            generator=torch.Generator().manual_seed(0),
            output_type="pt",
        ).images

    expected = image()
    report = fusewise.patch(pipeline)
    with FusedCalls() as calls:
        assert_close(image(), expected)
    assert expected.std() > 0.05 and calls["rms_norm_rope"] == 24
    assert {name.partition(".")[0] for name in report.replaced} == {"vae", "transformer"}


@pytest.mark.network
@pytest.mark.parametrize(
    ("name", "cls"),
    [
        ("google-bert/bert-base-uncased", "AutoModelForMaskedLM"),
        ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
        ("facebook/dinov2-small", "AutoModel"),
        ("openai-community/gpt2", "AutoModelForCausalLM"),
    ],
)
def test_pretrained(device, name, cls):
    transformers = pytest.importorskip("transformers")
    is_text = cls.endswith("LM")
    text = "The capital of France is Paris, and the river that runs through it is called the Seine."
    with skipping_offline(name):
        model = getattr(transformers, cls).from_pretrained(name, dtype=torch.float32).to(device)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name) if is_text else None

    @torch.no_grad()
    def predict():
        if is_text:
            return model(**tokenizer(text, return_tensors="pt").to(device))[0]
        pixels = randn(32, 3, 4, 4, device=device)
        pixels = torch.nn.functional.interpolate(pixels, 32, mode="bilinear").to(model.dtype)
        return model(pixels, **{"interpolate_pos_encoding": True} if "vit" in name else {})[0]

    truth = predict()
    fusewise.patch(model)
    with FusedCalls() as calls:
        found = predict()
    assert calls["bias_act"] >= 12 and calls["add_layer_norm"] >= 12
    assert torch.equal(found.argmax(-1), truth.argmax(-1))
    assert_close(found, truth)

    def error():
        errors = predict().float() - truth
        # A shift of all logits changes no prediction, and is most of GPT-2's error.
        errors -= errors.mean(-1, True)
        # The geometric mean, since a few images magnify any rounding and would decide a sum.
        return errors.norm(dim=-1).log().mean().exp()

    model.to(BF16)
    patched = error()
    fusewise.unpatch(model)
    assert patched <= NOISE * error()


@contextlib.contextmanager
def skipping_offline(name):
    try:
        yield
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
