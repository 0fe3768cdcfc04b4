"""Small models of well-known families against eager PyTorch, and a pretrained one."""

import pytest

from tests.support.pytorch import (
    PLACES,
    assert_close,
    compiled,
    gradients,
    left_to_pytorch,
    recorded,
    torch,
    twins,
)

nn = torch.nn

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def transformers():
    return pytest.importorskip("transformers")


def tokens():
    ids = torch.randint(0, 101, (2, 16))
    return {"input_ids": ids, "labels": ids}


def gpt2():
    sizes = {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 101, "n_positions": 16}
    dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers().GPT2Config(**sizes, **dropout, **ends, use_cache=False)
    model = transformers().GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # or it logs a warning, which breaks the graph
    return model, tokens()


def llama():
    config = transformers().LlamaConfig(
        **SIZES, num_hidden_layers=1, num_key_value_heads=2, vocab_size=101, use_cache=False
    )
    return transformers().LlamaForCausalLM(config), tokens()


def bert():
    config = transformers().BertConfig(
        **SIZES, **NO_DROPOUT, num_hidden_layers=1, vocab_size=101, attn_implementation="eager"
    )
    mask = torch.arange(16) < torch.tensor([[16], [11]])
    return transformers().BertForMaskedLM(config), {**tokens(), "attention_mask": mask.long()}


def vit():
    config = transformers().ViTConfig(
        **SIZES, **NO_DROPOUT, num_hidden_layers=1, image_size=16, patch_size=4, num_labels=5
    )
    inputs = {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([1, 4])}
    return transformers().ViTForImageClassification(config), inputs


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    config = transformers().T5Config(
        **sizes, vocab_size=101, dropout_rate=0.0, decoder_start_token_id=0, use_cache=False
    )
    return transformers().T5ForConditionalGeneration(config), tokens()


def whisper():
    each = {"layers": 1, "attention_heads": 4, "ffn_dim": 48}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in each.items()}
    sizes |= {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 12, "vocab_size": 101}
    ends = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers().WhisperConfig(**sizes, **ends, use_cache=False)
    inputs = {"input_features": torch.randn(2, 8, 24), "labels": tokens()["labels"]}
    model = transformers().WhisperForConditionalGeneration(config)
    return model.requires_grad_().eval(), inputs  # or it draws whether to skip each layer


def mixtral():
    experts = {"num_local_experts": 3, "num_experts_per_tok": 2, "num_key_value_heads": 2}
    config = transformers().MixtralConfig(
        **SIZES, **experts, num_hidden_layers=1, vocab_size=101, use_cache=False
    )
    config._experts_implementation = "batched_mm"  # the others break the graph, or need a GPU
    return transformers().MixtralForCausalLM(config), tokens()


def resnet():
    config = transformers().ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], num_labels=5
    )
    model = (
        transformers().ResNetForImageClassification(config).to(memory_format=torch.channels_last)
    )
    images = torch.randn(4, 3, 20, 20).to(memory_format=torch.channels_last)
    return model, {"pixel_values": images, "labels": torch.tensor([1, 4, 0, 2])}


class ConvolutionalBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1),
            nn.GroupNorm(2, 8),
            nn.SiLU(),
            nn.Conv2d(8, 8, 3, padding=1, bias=False),
            nn.BatchNorm2d(8),
        )

    def forward(self, x):
        y = torch.relu(x + self.layers(x))
        return {"loss": y.square().mean(), "logits": y}


def convolutional():
    return ConvolutionalBlock(), {"x": torch.randn(3, 8, 6, 5)}


MODELS = [gpt2, llama, bert, vit, t5, whisper, mixtral, resnet, convolutional]
THEIRS = ("mm", "convolution", "attention", "topk", "as_strided", "embedding_dense", "index_put")


def prepared(build, place):
    torch.manual_seed(0)
    model, inputs = build()
    return model.to(place), {name: x.to(place) for name, x in inputs.items()}


def step(run, model, inputs):
    outputs = run(**inputs)
    outputs["loss"].backward()
    return outputs["loss"], outputs["logits"], gradients(model), dict(model.named_buffers())


@pytest.mark.parametrize("build", MODELS)
@pytest.mark.parametrize("place", PLACES)
def test_training_step_matches_eager(build, place):
    model, inputs = prepared(build, place)
    eager, ours = twins(model)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual, report = recorded(step, compiled(ours), ours, inputs)
        assert_close(actual, step(eager, eager, inputs))
    assert all(any(word in op for word in THEIRS) for op in left_to_pytorch(report)), str(report)


@pytest.mark.gpu
@pytest.mark.parametrize("products", ["auto", "all"])
@pytest.mark.parametrize("build", MODELS)
def test_autocast_is_as_accurate_as_in_eager(build, products):
    model, inputs = prepared(build, "cuda")
    (exact, eager), (_, ours) = twins(model), twins(model)

    def all_gradients(run, model, dtype):
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            loss = run(**inputs)["loss"]
        loss.backward()
        return torch.cat([x.flatten() for x in gradients(model).values()])

    truth = all_gradients(exact, exact, None)
    allowed = 2 * (all_gradients(eager, eager, torch.bfloat16) - truth).norm()
    actual = all_gradients(compiled(ours, products=products), ours, torch.bfloat16)
    assert (actual - truth).norm() < allowed


@pytest.mark.parametrize("place", PLACES)
def test_pretrained_gpt2_generates_the_same_tokens(place):
    name = "distilbert/distilgpt2"
    try:
        tokenizer = transformers().AutoTokenizer.from_pretrained(name)
        model = transformers().AutoModelForCausalLM.from_pretrained(name).to(place)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    prompt = tokenizer("The quickest way to learn is", return_tensors="pt").to(place)
    settings = {"max_new_tokens": 6, "do_sample": False, "use_cache": False}
    expected = model.generate(**prompt, **settings)
    model.forward = compiled(model.forward, dynamic=True)
    actual, report = recorded(model.generate, **prompt, **settings)
    assert actual.tolist() == expected.tolist()
    assert report.plans
