"""Eight whole models with random weights, and what one step of each does."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import timm
import torch
import transformers
from torch import Tensor

Compile = Callable[[Any], Any]
SAMPLED = 4096  # elements of each result or gradient that are compared with eager's


class Workload(NamedTuple):
    step: Callable[[], Any]
    sample: Callable[[Any], Tensor]  # of what a step has worked out, given what it returned


def _sampled(*tensors: Tensor) -> Tensor:
    return torch.cat([x.flatten()[:: max(1, x.numel() // SAMPLED)].float() for x in tensors])


def _training(model: Any, loss: Callable[[], Tensor]) -> Workload:
    optimizer = torch.optim.SGD(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()

    return Workload(step, lambda _: _sampled(*(x.grad for x in model.parameters())))


def _language_model(model: Any, shape: tuple[int, int], compile: Compile) -> Workload:
    tokens = torch.randint(model.config.vocab_size, shape)
    model.loss_type = "ForCausalLM"  # or GPT-2 logs a warning, which breaks the graph
    run = compile(model.bfloat16().train())
    return _training(model, lambda: run(input_ids=tokens, labels=tokens).loss)


def gpt2(dropout: float, compile: Compile) -> Workload:
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = transformers.GPT2Config(**rates, use_cache=False)
    return _language_model(transformers.GPT2LMHeadModel(config), (16, 1024), compile)


def _llama(layers: int, mlp: int, heads: int, **more: Any) -> Any:
    sizes = {"hidden_size": 2048, "intermediate_size": mlp, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads // 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **more))


def llama_train(compile: Compile) -> Workload:
    return _language_model(_llama(6, 5632, 16, use_cache=False), (8, 2048), compile)


def bert_infer(compile: Compile) -> Workload:
    model = transformers.BertModel(transformers.BertConfig()).bfloat16().eval()
    tokens, run = torch.randint(model.config.vocab_size, (64, 512)), compile(model)
    return Workload(torch.no_grad()(lambda: run(input_ids=tokens).last_hidden_state), _sampled)


def vision(name: str, images: int, layout: Any, compile: Compile) -> Workload:
    model = timm.create_model(name).to(torch.bfloat16, memory_format=layout).train()
    x = torch.randn(images, 3, 224, 224).to(torch.bfloat16, memory_format=layout)
    labels, run = torch.randint(1000, (images,)), compile(model)
    return _training(model, lambda: torch.nn.functional.cross_entropy(run(x), labels))


def llama_decode(compile: Compile) -> Workload:
    """One token, after a prompt that fills half of a static cache."""
    model = _llama(16, 8192, 32).bfloat16().eval()
    cache = transformers.StaticCache(config=model.config, max_cache_len=2048)
    tokens, run = torch.randint(model.config.vocab_size, (1, 1025)), compile(model)
    prompt, token, position = tokens[:, :-1], tokens[:, -1:].clone(), torch.tensor([[1024]])
    with torch.no_grad():
        model(input_ids=prompt, past_key_values=cache)

    @torch.no_grad()
    def step() -> Tensor:
        return run(input_ids=token, position_ids=position, past_key_values=cache).logits

    return Workload(step, _sampled)


MODELS: dict[str, Callable[[Compile], Workload]] = {
    "gpt2_train": partial(gpt2, 0.0),
    "gpt2_dropout_train": partial(gpt2, 0.1),
    "llama_train": llama_train,
    "bert_infer": bert_infer,
    "vit_train": partial(vision, "vit_base_patch16_224", 96, torch.contiguous_format),
    "convnext_train": partial(vision, "convnext_tiny", 96, torch.channels_last),
    "resnet_train": partial(vision, "resnet50", 128, torch.channels_last),
    "llama_decode": llama_decode,
}
