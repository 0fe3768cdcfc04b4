"""The workloads as a PyTorch user would write them, with its own fused ops wherever it has one."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.chained_workloads import CAP, HEAD, WINDOW


def bias_gelu(x: Tensor, b: Tensor) -> Tensor:
    return F.gelu(x + b, approximate="tanh")


def swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, dim=-1)
    return F.silu(gate) * value


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    left, right = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-right, left], dim=-1) * sin


def instance_norm_bwd(g: Tensor, x: Tensor, dot: Tensor, rstd: Tensor) -> Tensor:
    def spread(per_channel: Tensor) -> Tensor:
        return per_channel[:, :, None, None, None]

    slope = dot / x[0, 0].numel() * rstd**2
    return (g - x * spread(slope) - spread(g[:, :, 0, 0, 0])) * spread(rstd)


def expand_siblings(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return a + b, a.expand(9, -1).reshape(-1)


def transpose_add(x: Tensor, y: Tensor) -> Tensor:
    return y + x.T


def adam(p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rate, beta1, beta2, eps, step = 1e-2, 0.9, 0.999, 1e-8, 1000
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g * g
    update = (m / (1 - beta1**step)) / (torch.sqrt(v / (1 - beta2**step)) + eps)
    return p - rate * update, m, v


def pad_odd(x: Tensor) -> Tensor:
    return F.pad(F.relu(x), (3, 4, 1, 2))


def row_sum(x: Tensor) -> Tensor:
    return x.sum(1)


def column_sum(x: Tensor) -> Tensor:
    return x.sum(0)


def sum_of_squares(x: Tensor) -> Tensor:
    return (x * x).sum()


def argmax(x: Tensor) -> Tensor:
    return x.argmax(1)


def layer_norm(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.layer_norm(x, w.shape, w, b)


def add_rms_norm(x: Tensor, s: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    h = x + s
    return F.rms_norm(h, w.shape, w, 1e-6), h


def head_rms_norm(x: Tensor, w: Tensor) -> Tensor:
    return F.rms_norm(x, w.shape, w, 1e-6)


def masked_softmax(x: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, x / 8, -torch.inf).softmax(-1)


def wide_softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets, reduction="none")


def group_norm(x: Tensor, w: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    batch, channels, height, width = x.shape
    return torch.ops.aten.native_group_norm(x, w, b, batch, channels, height * width, 32, 1e-5)


def group_norm_nhwc_silu(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    y = F.group_norm(x.movedim(-1, 1), 32, w, b)
    return F.silu(y).movedim(1, -1).contiguous()


def batch_norm_relu(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.relu(F.batch_norm(x, None, None, w, b, training=True))


def layer_norm_bwd(
    g: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, w: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    if x.is_cpu:  # there, the statistics must have the weight's dtype
        mean, rstd = mean.to(w.dtype), rstd.to(w.dtype)
    bias = w  # only its shape and dtype are read
    wanted = [True, True, True]
    return torch.ops.aten.native_layer_norm_backward(g, x, w.shape, mean, rstd, w, bias, wanted)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch._int_mm(a, b)


def linear_gelu(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.gelu(F.linear(x, w, b))


def addmm_residual_relu(a: Tensor, b: Tensor, c: Tensor, s: Tensor) -> Tensor:
    return F.relu(torch.addmm(c, a, b, beta=2, alpha=0.5) + s)


def gated_mlp(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return F.silu(F.linear(x, a)) * F.linear(x, b)


def cat_addmm(*operands: Tensor) -> Tensor:
    layers = zip(operands[0::3], operands[1::3], operands[2::3], strict=True)
    return torch.cat([torch.addmm(b, x, w) for x, w, b in layers], dim=1)


def bmm_scale(q: Tensor, k: Tensor) -> Tensor:
    return q @ k.transpose(1, 2) / 8


def int8_weights(a: Tensor, w: Tensor, scale: Tensor) -> Tensor:
    return (a @ w.to(a.dtype)) * scale


def deep_k(a: Tensor, b: Tensor) -> Tensor:
    return F.relu(a @ b)


# Products that meet reductions


def _scores(q: Tensor, k: Tensor) -> Tensor:
    return q @ k.mT * q.shape[-1] ** -0.5


def _positions(s: Tensor) -> tuple[Tensor, Tensor]:
    i, j = (torch.arange(n, device=s.device) for n in s.shape[-2:])
    return i[:, None], j


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _scores(q, k).softmax(-1) @ v


def attention_causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    i, j = _positions(s := _scores(q, k))
    return s.masked_fill(j > i, -torch.inf).softmax(-1) @ v


def attention_capped_window(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    i, j = _positions(s := CAP * torch.tanh(_scores(q, k) / CAP))
    return s.masked_fill((j > i) | (i - j >= WINDOW), -torch.inf).softmax(-1) @ v


def attention_decode(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The heads of a group are rows of one product, or PyTorch would copy the keys for each."""
    return attention(q.transpose(-2, -3), k, v).transpose(-2, -3)


def attention_alibi(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor) -> Tensor:
    i, j = _positions(s := _scores(q, k))
    return (s + slopes * (j - i)).masked_fill(j > i, -torch.inf).softmax(-1).to(v.dtype) @ v


def attention_prefix(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    i, j = _positions(s := _scores(q, k))
    return s.masked_fill((j > i) & (j >= WINDOW), -torch.inf).softmax(-1) @ v


def attention_bias(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    return (_scores(q, k) + bias).softmax(-1) @ v


def linear_cross_entropy(x: Tensor, w: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(x @ w.T, labels, reduction="none")


def nearest_centroid(x: Tensor, c: Tensor) -> Tensor:
    return ((c * c).sum(1) - 2 * x @ c.T).amin(1)


def split_gated_mlp(x: Tensor, w: Tensor) -> Tensor:
    gate, up = (x @ w.T).chunk(2, -1)
    return F.silu(gate) * up


def qk_norm(x: Tensor, w: Tensor, gain: Tensor) -> Tensor:
    return F.rms_norm((x @ w.T).view(len(x), -1, HEAD), (HEAD,), gain, 1e-6)
