"""`generate` with replayed steps gives what the unpatched model's gives."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fusewise
from fusewise._graphs.generation import cache, decoder, tracing
from fusewise._products import decoding
from support.model_checks import assert_close
from support.tiny_models import FAMILIES, HIDDEN, VOCABULARY, randomize, tiny, token_ids

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

NEW = 12
CACHE = (
    "cache"
    if "cache" in transformers.generation.GenerateDecoderOnlyOutput.__annotations__
    else "past_key_values"
)


class Pair:
    def __init__(self, model):
        self.plain, self.graphed = model, copy.deepcopy(model)
        self.report = fusewise.patch(self.graphed, graphs=True).graphs

    def both(self, action):
        results, states = [], []
        for model in (self.graphed, self.plain):
            torch.manual_seed(0)
            results.append(action(model))
            states.append(torch.rand(4, device=model.device))
        assert torch.equal(*states)
        return results

    def check(self, ids=None, precision=None, **options):
        """Returns the number of steps that were replayed."""
        ids = token_ids(self.plain.device) if ids is None else ids
        usual = {"max_new_tokens": NEW, "min_new_tokens": NEW, "do_sample": False}
        usual |= {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
        before = self.steps()
        found, expected = self.both(lambda model: model.generate(ids, **usual | options))
        assert type(found) is type(expected)
        assert torch.equal(found.sequences, expected.sequences)
        assert_close(found.logits, expected.logits, precision)
        assert_close(
            *([s.nan_to_num(neginf=-9) for s in r.scores] for r in (found, expected)), precision
        )
        assert_same_cache(found[CACHE], expected[CACHE], options.get("attention_mask"), precision)
        return self.steps() - before

    def steps(self):
        recorded = (entry for entries in self.report.recorded.values() for entry in entries)
        return sum(count for description, count in recorded if "generate" in description)

    def reasons(self):
        return " | ".join(r for reasons in self.report.not_replayed.values() for r in reasons)


def assert_same_cache(found, expected, mask=None, precision=None):
    assert type(found) is type(expected)
    for ours, theirs in zip(found.layers, expected.layers, strict=True):
        assert ours.get_seq_length() == theirs.get_seq_length()
        tail = slice(None) if mask is None else slice(-2, None)  # Padding may hold anything.
        assert_close(
            *([x.keys[:, :, tail], x.values[:, :, tail]] for x in (ours, theirs)), precision
        )


def left_padded(ids):
    mask = torch.ones_like(ids)
    mask[0, :4] = 0
    return mask


FAMILIES_WITH = {
    **{
        name: {} for name in ("llama", "llama-bias-gelu", "qwen2", "qwen3", "gemma", "phi3", "gpt2")
    },
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 16, "attn_implementation": "eager", "attn_logit_softcapping": 0.5},
    "gemma3": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
}


@pytest.mark.parametrize("family", FAMILIES_WITH)
def test_a_family(device, family):
    pair = Pair(tiny(family, device, **FAMILIES_WITH[family]))
    ids = token_ids(device)
    assert pair.check() == NEW - 1, pair.report
    assert pair.check(attention_mask=left_padded(ids), do_sample=True, top_k=5) == NEW - 1
    assert pair.check(ids[:1, :1]) == NEW - 1


def test_phi_2_with_its_partial_rotation_and_parallel_blocks(device):
    config = transformers.PhiConfig(**FAMILIES["llama"][1] | {"num_key_value_heads": 4})
    assert Pair(randomize(transformers.PhiForCausalLM(config)).to(device)).check() == NEW - 1


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3"])
def test_a_layer_is_five_launches(device, family):
    pair = Pair(tiny(family, device))
    pair.check()
    (recorded,) = pair.graphed._fusewise.region.decoders.values()
    steps = recorded._program.steps
    first = next(i for i, step in enumerate(steps) if step.op is decoding.layers)
    layer = [["addend", "norm"], ["rotation"], [], ["addend", "gate", "norm"], []]
    assert [sorted(step.keywords) for step in steps[first:]] == [*layer, *layer, ["addend", "norm"]]


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3", "mixtral", "qwen3-moe"])
def test_bfloat16(device, family):
    """With the tokens prescribed, since rounding may choose others."""
    pair = Pair(tiny(family, device).bfloat16())
    fusewise.patch(pair.plain)
    options = {"prefix_allowed_tokens_fn": lambda row, ids: [3 + (7 * len(ids) + row) % 90]}
    replayed = pair.check(precision=torch.bfloat16, min_new_tokens=0, **options)
    assert replayed == NEW - 1 or (device == "cpu" and "host reads" in pair.reasons())


def test_prompts_of_any_length_share_one_recording_and_the_cache_grows(device, monkeypatch):
    monkeypatch.setattr(cache, "POSITIONS_STEP", 8)
    pair = Pair(tiny("gemma3", device, **FAMILIES_WITH["gemma3"] | {"sliding_window": 12}))
    ids = token_ids(device).repeat(1, 6)
    for length, new in ((2, 30), (60, 9), (7, 3), (16, 17)):
        assert pair.check(ids[:, :length], max_new_tokens=new, min_new_tokens=new) == new - 1
    assert len(pair.report.recorded[""]) == 1


def test_a_large_cache_is_freed_after_the_call(device, monkeypatch):
    monkeypatch.setattr(decoder, "_MOST_KEPT_BYTES", 0)
    pair = Pair(tiny("llama", device))
    assert [pair.check() for _ in range(5)] == [NEW - 1] * 5
    assert [d._cache for d in pair.graphed._fusewise.region.decoders.values()] == [None]


@pytest.mark.cuda
def test_thousands_of_tokens():
    device = "cuda"
    pair = Pair(tiny("llama", device, max_position_embeddings=8192))
    tokens = pair.graphed.generate(token_ids(device), max_new_tokens=4096, min_new_tokens=4096)
    logits = pair.plain(tokens).logits[:, -4097:-1].index_fill(2, tokens.new_tensor(2), -9)
    assert_close(logits.gather(2, tokens[:, -4096:, None])[..., 0], logits.amax(-1))
    assert pair.steps() == 4095


def test_sequences_that_end_at_different_times(device):
    pair = Pair(tiny("llama", device))
    ends = pair.plain.generate(token_ids(device), max_new_tokens=NEW)[(0, 1), (-9, -5)].tolist()
    assert 0 < pair.check(eos_token_id=ends, min_new_tokens=0) < NEW - 1
    assert pair.check(eos_token_id=[*range(VOCABULARY)], min_new_tokens=0) == 0


def test_processors_criteria_and_streamers_see_the_same_calls(device):
    def generate(model):
        seen = []

        class Watcher:
            def __call__(self, ids, scores):
                seen.append(ids.tolist())
                return scores.roll(len(seen), -1)

            put = staticmethod(lambda tokens: seen.append((tokens.device.type, tokens.tolist())))
            end = staticmethod(lambda: seen.append("end"))

        def stops(ids, scores):
            seen.append(ids.tolist())
            return ids.new_tensor([len(seen) > 12, len(seen) > 20]).bool()

        options = {"logits_processor": [Watcher()], "stopping_criteria": [stops]}
        options |= {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "top_p": 0.9}
        tokens = model.generate(
            token_ids(device), streamer=Watcher(), do_sample=True, max_new_tokens=30, **options
        )
        return tokens.tolist(), seen

    pair = Pair(tiny("llama", device))
    found, expected = pair.both(generate)
    assert found == expected
    assert pair.steps() > 3


def test_stop_strings_with_a_tokenizer(device):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "abcdef"]
    words += [f"w{i}x" for i in range(len(words), VOCABULARY)]
    tokenizer = transformers.BertTokenizer({word: i for i, word in enumerate(words)})
    pair, ids = Pair(tiny("llama", device)), token_ids(device)[:1]
    stop = words[pair.plain.generate(ids, max_new_tokens=6, min_new_tokens=6)[0, -1]]
    assert 0 < pair.check(ids, stop_strings=[stop], tokenizer=tokenizer) < NEW - 1


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_cache_that_the_caller_passes_in_and_goes_on_with(device, family):
    def chat(model):
        own, ids = transformers.DynamicCache(config=model.config), token_ids(device)
        for turn in range(3):
            ids = torch.cat([ids, token_ids(device, turn)[:, :3]], 1)
            options = {"max_new_tokens": 6, "min_new_tokens": 6, CACHE: own}
            ids = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return ids, own

    pair = Pair(tiny(family, device, **FAMILIES_WITH[family]))
    found, expected = pair.both(chat)
    assert torch.equal(found[0], expected[0])
    assert_same_cache(found[1], expected[1])
    assert pair.steps() == 15


def test_other_ways_to_call_it(device):
    pair, ids = Pair(tiny("llama", device)), token_ids(device)
    assert pair.check(num_return_sequences=2, do_sample=True) == NEW - 1
    assert (
        pair.check(attention_mask=(torch.arange(11, device=device) % 3 != 2).expand(2, -1).long())
        == NEW - 1
    )
    with torch.inference_mode():
        assert pair.check() == NEW - 1
    assert pair.check(prefill_chunk_size=4) == NEW - 1
    embedded = {"inputs_embeds": pair.plain.get_input_embeddings()(ids), "max_new_tokens": 5}
    assert torch.equal(*pair.both(lambda model: model.generate(**embedded)))


def test_weights_that_an_optimiser_changes_and_a_model_that_changes(device):
    pair = Pair(tiny("llama", device))
    for _ in range(4):
        assert pair.check() == NEW - 1
        pair.both(lambda model: [p.data.add_(torch.randn_like(p) / 20) for p in model.parameters()])
    for model in (pair.plain, pair.graphed):
        model.model.norm.variance_epsilon = 1.0
        model.lm_head.weight.data = -model.lm_head.weight.data
    assert pair.check() == NEW - 1


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_lora(device, dropout):
    options = {"target_modules": "all-linear", "init_lora_weights": False, "lora_dropout": dropout}
    pair = Pair(peft.get_peft_model(tiny("llama", device), peft.LoraConfig(**options)).train())
    assert pair.check(do_sample=True) == NEW - 1
    assert pair.check(min_new_tokens=4, eos_token_id=[*range(3, VOCABULARY)]) == 4
    with pair.plain.disable_adapter(), pair.graphed.disable_adapter():
        assert pair.check() == NEW - 1


def test_the_language_model_of_a_vision_language_model(device):
    text = transformers.LlamaConfig(**FAMILIES["llama"][1])
    sizes = {"hidden_size": HIDDEN, "num_hidden_layers": 1, "num_attention_heads": 4}
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, intermediate_size=8, **sizes)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=2)
    pair = Pair(randomize(transformers.LlavaForConditionalGeneration(config)).to(device))
    ids = token_ids(device).index_fill(1, torch.arange(4, device=device), 2)
    options = {"pixel_values": torch.randn(2, 3, 8, 8, device=device), "suppress_tokens": [2]}
    assert pair.check(ids, **options) == NEW - 1


def test_rotary_angles_that_change_with_the_length(device):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    pair = Pair(tiny("llama", device, max_position_embeddings=17, rope_parameters=rope))
    pair.check()
    assert "a condition in the model's step has changed" in pair.reasons()


OTHERS = {
    "the mode is beam_search": {"num_beams": 2},
    "the mode is assisted_generation": {"prompt_lookup_num_tokens": 2},
    "the cache is a StaticCache": {"cache_implementation": "static", "disable_compile": True},
    "has no cache": {"use_cache": False},
    "hidden states are returned": {"output_hidden_states": True},
}


@pytest.mark.parametrize(("reason", "options"), OTHERS.items(), ids=OTHERS)
def test_a_call_that_runs_as_before(device, reason, options):
    pair, ids = Pair(tiny("llama", device)), token_ids(device)[:1]
    assert torch.equal(*pair.both(lambda model: model.generate(ids, max_new_tokens=6, **options)))
    assert reason in pair.reasons()


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("gpt-oss", "its attention has s_aux"),
        ("deepseek-v3", "in generate"),
        ("t5", "has an encoder"),
    ],
)
def test_a_model_that_runs_as_before(device, family, reason):
    pair = Pair(tiny(family, device))
    assert torch.equal(
        *pair.both(lambda model: model.generate(token_ids(device), max_new_tokens=6))
    )
    assert reason in pair.reasons()
    assert pair.steps() == 0


def test_a_hook_runs_at_every_step(device):
    pair, calls = Pair(tiny("llama", device)), []
    pair.graphed.model.norm.register_forward_hook(lambda *_: calls.append(1))
    assert pair.check() == 0
    assert len(calls) == NEW
    assert "in generate, a LlamaRMSNorm in it has a hook" in pair.reasons()


def test_a_kernel_that_goes_past_the_dispatcher(device):
    class Hidden(torch.nn.Module):
        def forward(self, x):
            with torch.utils._python_dispatch._disable_current_modes():
                x.neg_()
            return x

    model = tiny("llama", device)
    model.model.norm = torch.nn.Sequential(model.model.norm, Hidden())
    pair = Pair(model)
    assert pair.check() == 0
    assert "its step gives other logits" in pair.reasons()


def generated(model, seed=0, **options):
    ids = token_ids(model.device, seed)
    return model.generate(ids, max_new_tokens=NEW, min_new_tokens=NEW, **options)


def test_threads(device):
    pair, seeds = Pair(tiny("llama", device)), [0, 1, 2] * 3
    with ThreadPoolExecutor(3) as threads:
        found = list(threads.map(functools.partial(generated, pair.graphed), seeds))
    assert_close(found, [generated(pair.plain, seed) for seed in seeds])


def test_no_step_is_learnt_while_another_thread_generates(device):
    """That would take back the other's random numbers."""
    pair, found = Pair(tiny("llama", device)), []

    def meanwhile(_ids, scores):
        if not found:
            with ThreadPoolExecutor(1) as thread:
                found.append((thread.submit(generated, pair.graphed, 1).result(), pair.steps()))
        return scores

    assert_close(generated(pair.graphed, logits_processor=[meanwhile]), generated(pair.plain))
    assert_close(found[0][0], generated(pair.plain, 1))
    assert (found[0][1], pair.steps()) == (0, NEW - 1)
    assert "another thread is inside the model" in pair.reasons()


def test_a_model_with_the_same_config_runs_while_a_step_is_learnt(device, monkeypatch):
    pair, found = Pair(tiny("llama", device)), []
    sibling, ids = type(pair.plain)(pair.graphed.config).to(device).eval(), token_ids(device)
    update = tracing._Attention.update

    def meanwhile(*args, **keywords):
        with ThreadPoolExecutor(1) as thread:
            found.append(thread.submit(sibling, ids).result().logits)
        return update(*args, **keywords)

    monkeypatch.setattr(tracing._Attention, "update", meanwhile)
    assert pair.check() == NEW - 1
    assert_close(found, [sibling(ids).logits] * pair.plain.config.num_hidden_layers)


def test_copies_and_unpatch(device):
    pair = Pair(tiny("llama", device))
    pair.graphed = copy.deepcopy(pair.graphed)
    pair.report = fusewise.graph_report(pair.graphed)
    assert pair.check() == NEW - 1
    fusewise.unpatch(pair.graphed)
    assert vars(pair.graphed).keys() == vars(pair.plain).keys()


def test_grpo(device, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    words = ["[PAD]", "[UNK]", "[SEP]", "[CLS]", "[MASK]", *(f"w{i}" for i in range(5, VOCABULARY))]
    tokenizer = transformers.BertTokenizer({word: i for i, word in enumerate(words)})
    tokenizer.eos_token = "[SEP]"
    prompts = datasets.Dataset.from_dict({"prompt": ["w7 w8", "w9", "w10 w11 w12", "w13"] * 2})
    options = {"max_steps": 4, "per_device_train_batch_size": 4, "num_generations": 2}
    options |= {"max_completion_length": 8, "use_cpu": device == "cpu", "bf16": False}
    options |= {"optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "report_to": []}

    def train(model):
        seen = []

        def reward(completions, **_):
            seen.extend(completions)
            return [float(text.count("1")) for text in completions]

        config = trl.GRPOConfig(tmp_path, **options)
        trl.GRPOTrainer(model, reward, config, prompts, processing_class=tokenizer).train()
        return seen

    pair = Pair(tiny("llama", device))
    found, expected = pair.both(train)
    assert found == expected
    assert pair.steps() == 4 * 7, pair.report


def _wrapped(forward, *args, **keywords):
    return forward(*args, **keywords)


def test_a_forward_that_was_wrapped_before_patch(device):
    model = tiny("llama", device)
    model.forward = functools.update_wrapper(
        functools.partial(_wrapped, model.forward), type(model).forward
    )
    pair = Pair(model)
    assert pair.check() >= NEW - 2
    twin = copy.deepcopy(pair.graphed)
    assert twin.forward.func is _wrapped and "generate" in vars(twin)
    fusewise.unpatch(twin)
    assert vars(twin).keys() == vars(model).keys()
