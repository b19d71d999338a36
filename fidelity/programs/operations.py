"""Run common operations one at a time, forward and backward, and record what each allocates and frees, in order."""

import torch
import torch.nn.functional as F
from recording import RELEASE, recorded

HALF, LONG = torch.float16, torch.int64


def x(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device="cuda")


def w(*shape, dtype=torch.float32):
    return x(*shape, dtype=dtype).requires_grad_()


def ids(*shape):
    return x(*shape, dtype=LONG)


def flipped(*shape, dtype=torch.float32):
    """A tensor of that shape whose first two dimensions are swapped in memory."""
    return x(shape[1], shape[0], *shape[2:], dtype=dtype).transpose(0, 1).requires_grad_(dtype.is_floating_point)


def products():
    yield "mm", torch.mm, w(60, 32), w(32, 48)
    yield "mm of slices", torch.mm, w(60, 64)[:, ::2], w(32, 96)[:, ::2]
    yield "mm of rows", torch.mm, w(60, 64)[:, :32], w(48, 32).t()
    yield "mm summed", lambda a, b: (a @ b).sum(), w(60, 32), w(32, 48)
    yield "linear", F.linear, w(2, 30, 32), w(48, 32), w(48)
    yield "linear half", F.linear, w(60, 32, dtype=HALF), w(48, 32, dtype=HALF), w(48, dtype=HALF)
    yield "linear of one row", F.linear, w(1, 32), w(48, 32), w(48)
    yield "linear to one column", F.linear, w(60, 32), w(1, 32), w(1)
    yield "linear flipped", F.linear, flipped(2, 30, 32), w(48, 32), w(48)
    yield "linear of a slice", F.linear, w(60, 64)[:, ::2], w(48, 32), w(48)
    yield "linear of rows", F.linear, w(60, 5, 32)[:, 0], w(48, 32), w(48)
    yield "addmm of a matrix", torch.addmm, w(60, 48), w(60, 32), w(32, 48)
    yield "addmm of a half matrix", torch.addmm, *(w(*shape, dtype=HALF) for shape in ((64, 48), (64, 32), (32, 48)))
    yield "addmm of a row", torch.addmm, w(1, 48), w(60, 32), w(32, 48)
    yield "bmm", torch.bmm, w(3, 60, 32), w(3, 48, 32).transpose(1, 2)
    yield "bmm flipped", torch.bmm, flipped(3, 60, 32), flipped(3, 32, 48)
    yield "bmm of slices", torch.bmm, w(3, 60, 64)[..., ::2], w(3, 32, 96)[..., ::2]
    yield "bmm summed", lambda a, b: (a @ b).sum(), w(3, 60, 32), w(3, 32, 48)
    yield "baddbmm", torch.baddbmm, w(48), w(3, 60, 32), w(3, 32, 48)
    yield "matmul of heads", torch.matmul, w(2, 60, 3, 32).transpose(1, 2), w(2, 3, 32, 48)
    yield "mv", torch.mv, w(60, 32), w(32)
    yield "dot", torch.dot, w(32), w(32)


def reductions():
    yield "sum", torch.sum, w(8, 4096, 16)
    yield "sum of many", torch.sum, w(1 << 26)
    yield "sum beyond 32 bits", lambda a: a.sum(0), x(40000, 30000, dtype=HALF)
    yield "sum of few", torch.sum, w(100)
    yield "sum of columns", lambda a: a.sum(0), w(4096, 768)
    yield "sum of half columns", lambda a: a.sum(0), w(12288, 3072, dtype=HALF)
    yield "sum of odd columns", lambda a: a.sum(0), w(5000, 77)
    yield "sum of rows", lambda a: a.sum(-1), w(512, 4096)
    yield "sum of long rows", lambda a: a.sum(-1), w(4, 1 << 20)
    yield "sum of channels", lambda a: a.sum((0, 2, 3)), w(64, 16, 56, 56)
    yield "sum of half as float", lambda a: a.sum(dtype=torch.float32), x(1 << 20, dtype=HALF)
    yield "sum of flags", torch.sum, x(1 << 20, dtype=torch.bool)
    yield "mean", torch.mean, w(1 << 20)
    yield "norm", torch.linalg.vector_norm, w(1 << 20)
    yield "var", torch.var, x(1 << 20)
    yield "max", torch.max, x(1 << 20)
    yield "amax", lambda a: a.amax(0), x(4096, 768)
    yield "max of rows", lambda a: a.max(-1), w(512, 4096)
    yield "argmax", lambda a: a.argmax(-1), x(2, 1 << 20)
    yield "any", torch.any, x(1 << 22, dtype=torch.bool)
    yield "all of integers", torch.all, ids(3000)
    yield "cumsum", lambda a: a.cumsum(-1), w(4, 5000)
    yield "cumsum of flags", lambda a: a.cumsum(-1), x(4, 5000, dtype=torch.bool)
    yield "cumsum flipped", lambda a: a.cumsum(-1), flipped(4, 5000)
    yield "logsumexp", lambda a: a.logsumexp(-1), w(60, 500)


def orderings():
    yield "sort of short rows", torch.sort, x(6, 100)
    yield "sort of long rows", torch.sort, x(6, 50000)
    yield "sort of one row", torch.sort, x(1, 50000)
    yield "topk of short rows", lambda a: a.topk(2), w(600, 8)
    yield "topk of long rows", lambda a: a.topk(50), x(4, 50000)
    yield "sort of many rows", torch.sort, x(200, 5000)
    yield "sort of columns", lambda a: a.sort(0), x(5000, 6)
    # Earlier releases check the probabilities on the host, and the null driver has only zeros to show them.
    if RELEASE >= (2, 6):
        yield "multinomial", lambda a: torch.multinomial(a, 1), x(4, 50000) + 1


def normalisations():
    yield "softmax", lambda a: a.softmax(-1), w(6, 50, 70)
    yield "softmax flipped", lambda a: a.softmax(-1), flipped(6, 50, 70)
    yield "softmax to float", lambda a: a.softmax(-1, dtype=torch.float32), w(6, 50, 70, dtype=HALF)
    yield "log_softmax", lambda a: a.log_softmax(1), flipped(6, 50, 70)
    yield "layer_norm", lambda a, *p: F.layer_norm(a, (70,), *p), w(6, 50, 70), w(70), w(70)
    yield "layer_norm flipped", lambda a, *p: F.layer_norm(a, (70,), *p), flipped(6, 50, 70), w(70), w(70)
    yield "layer_norm half", lambda a, *p: F.layer_norm(a, (64,), *p), w(300, 64, dtype=HALF), w(64, dtype=HALF)
    yield "layer_norm summed", lambda a: F.layer_norm(a, (70,)).sum(), w(6, 50, 70)
    yield "group_norm", lambda a, *p: F.group_norm(a, 4, *p), w(6, 16, 10, 10), w(16), w(16)
    for name, training in (("batch_norm", True), ("batch_norm frozen", False)):
        for kind, dtype in (("", torch.float32), (" half", HALF)):
            inputs = w(6, 16, 10, 10, dtype=dtype), x(16), x(16), w(16), w(16), training, 0.1, 1e-5
            yield name + kind, torch.native_batch_norm, inputs[0], *inputs[3:5], *inputs[1:3], *inputs[5:]
    if hasattr(F, "rms_norm"):
        yield "rms_norm", lambda a, b: F.rms_norm(a, (64,), b), w(6, 50, 64, dtype=HALF), w(64, dtype=HALF)


def losses():
    yield "cross_entropy", F.cross_entropy, w(300, 1000), ids(300)
    yield "cross_entropy of each", lambda a, b: F.cross_entropy(a, b, reduction="none"), w(300, 1000), ids(300)
    yield "nll_loss of slices", F.nll_loss, w(300, 2000)[:, ::2], ids(300, 2)[:, 0]
    yield "cross_entropy of pixels", F.cross_entropy, w(3, 10, 20, 20), ids(3, 20, 20)
    yield "mse_loss", F.mse_loss, w(300, 100), x(300, 100)
    yield "smooth_l1_loss", F.smooth_l1_loss, w(300, 100), x(300, 100)
    yield "binary_cross_entropy", F.binary_cross_entropy, w(300, 100), x(300, 100)
    yield "binary_cross_entropy_with_logits", F.binary_cross_entropy_with_logits, w(300, 100), x(300, 100)


def indexing():
    yield "embedding of few", F.embedding, ids(4, 100), w(1000, 64)
    yield "embedding of repeats", F.embedding, ids(1, 100).expand(4, 100), w(1000, 64)
    yield "embedding of many", F.embedding, ids(12, 1024), w(1000, 64)
    yield "embedding of many halves", F.embedding, ids(4, 1024), w(50000, 64, dtype=HALF)
    yield "index", lambda a, b: a[b], w(1000, 64), ids(300)
    yield "index twice", lambda a, b: a[b, b], w(100, 70, 8), ids(300)
    yield "index a grid", lambda a, b, c: a[b, c], x(100, 70), ids(30, 1), ids(1, 20)
    yield "index_put on a grid", lambda a, *b: a.index_put_(b[:2], b[2]), x(100, 70), ids(30, 1), ids(1, 20), x(30, 20)
    yield "index_put", lambda a, b, c: a.index_put((b,), c), x(1000, 64), ids(300), x(300, 64)
    yield "index_select", lambda a, b: a.index_select(0, b), w(1000, 64), ids(300)
    yield "gather", lambda a, b: a.gather(1, b), w(300, 64), ids(300, 2)
    yield "masked_fill", lambda a, b: a.masked_fill(b, 0.0), w(6, 50, 70), x(50, 70, dtype=torch.bool)
    yield "where", lambda a, b: torch.where(b, a, 0.0), w(6, 50, 70), x(50, 70, dtype=torch.bool)
    yield "where of two types", torch.where, x(50, 70, dtype=torch.bool), x(50, 70, dtype=HALF), x(50, 70)
    yield "cat", lambda *parts: torch.cat(parts, 1), w(6, 50, 70), flipped(6, 5, 70)
    yield "cat of two types", lambda *parts: torch.cat(parts), x(50, 70), x(5, 70, dtype=HALF)
    yield "stack", lambda *parts: torch.stack(parts), w(50, 70), w(50, 70)
    yield "split", lambda a: a.split(10, 1)[1] * 2, w(50, 30)
    yield "pad", lambda a: F.pad(a, (1, 2)), w(50, 30)
    yield "repeat", lambda a: a.repeat(2, 3), w(50, 30)
    yield "repeat_interleave", lambda a: a.repeat_interleave(3, 1, output_size=90), x(50, 30)
    yield "tril", torch.tril, flipped(6, 50, 70)
    yield "roll", lambda a: a.roll(1, 1), flipped(6, 50, 70)
    yield "flip", lambda a: a.flip(1), flipped(6, 50, 70)


def elementwise():
    yield "add of two types", torch.add, w(50, 70), w(70, dtype=HALF)
    yield "multiply by a number", lambda a: a * 2, flipped(6, 50, 70)
    yield "divide", torch.div, w(50, 70), w(50, 1)
    yield "compare", lambda a: a > 0.5, ids(50, 70)
    yield "power", lambda a: a**3.0, w(50, 70)
    yield "power of a number", lambda a: 10000**a, x(50, 70)
    yield "subtract from a number", lambda a: 1.0 - a, w(50, 70)
    yield "clamp", lambda a: a.clamp(max=1.0), w(50, 70)
    for function in (F.gelu, F.silu, F.relu, torch.tanh, torch.sigmoid, F.softplus, F.logsigmoid, torch.abs):
        yield function.__name__, function, flipped(6, 50, 70)
    yield "dropout", F.dropout, flipped(6, 50, 70)
    yield "isfinite", torch.isfinite, x(50, 70)


def copies():
    yield "contiguous", torch.Tensor.contiguous, flipped(6, 50, 70)
    yield "cast", torch.Tensor.half, flipped(6, 50, 70)
    yield "upload", torch.Tensor.cuda, torch.zeros(50, 70).t()
    yield "upload and cast", lambda a: a.to("cuda", HALF), torch.zeros(50, 70)
    yield "upload into a slice", torch.Tensor.copy_, x(50, 140)[:, ::2], torch.zeros(50, 70)
    yield "download", torch.Tensor.cpu, x(50, 70).t()
    yield "download a slice", torch.Tensor.cpu, x(50, 140)[:, ::2]
    yield "download and cast", lambda a: a.to("cpu", HALF), x(50, 70)


def images():
    yield "max_pool2d", lambda a: F.max_pool2d(a, 2), w(6, 16, 10, 10)
    yield "avg_pool2d", lambda a: F.avg_pool2d(a, 2), flipped(6, 16, 10, 10)
    yield "adaptive_avg_pool2d", lambda a: F.adaptive_avg_pool2d(a, 3), w(6, 16, 10, 10)
    yield "upsample", lambda a: F.interpolate(a, scale_factor=2.0), w(6, 16, 10, 10)
    yield "upsample bilinear", lambda a: F.interpolate(a, scale_factor=2.0, mode="bilinear"), w(6, 16, 10, 10)


def convolutions():
    """torch's own kernels, which it takes where it can't use cuDNN."""
    with torch.backends.cudnn.flags(enabled=False):
        yield "conv2d", F.conv2d, w(3, 8, 64, 64), w(6, 8, 3, 3)
        yield "conv2d 1x1", F.conv2d, w(3, 32, 64, 64), w(6, 32, 1, 1)
        yield "conv2d dilated", lambda a, b: F.conv2d(a, b, dilation=2), w(3, 8, 64, 64), w(6, 8, 3, 3)
        yield "conv2d in groups", lambda a, b: F.conv2d(a, b, groups=2), w(3, 8, 64, 64), w(6, 4, 3, 3)
        yield "conv2d depthwise", lambda a, b: F.conv2d(a, b, groups=8), w(3, 8, 64, 64), w(8, 1, 3, 3)
        yield "conv2d transposed", F.conv_transpose2d, w(3, 8, 64, 64), w(8, 6, 3, 3)
        yield "conv3d", F.conv3d, w(2, 4, 8, 32, 32), w(6, 4, 3, 3, 3)


def attention():
    def heads(length=200, size=64, count=3, dtype=HALF):
        return w(2, length, count, size, dtype=dtype).transpose(1, 2)

    def attend(**options):
        return lambda *tensors: F.scaled_dot_product_attention(*tensors, **options)

    yield "attention", attend(is_causal=True), heads(), heads(), heads()
    yield "attention contiguous", attend(), *(w(2, 3, 200, 64, dtype=HALF) for _ in range(3))
    yield "attention dropout", attend(dropout_p=0.1), heads(), heads(), heads()
    yield "attention wide", attend(), *(heads(size=128) for _ in range(3))
    yield "attention of 160", attend(), *(heads(size=160) for _ in range(3))
    yield "attention odd heads", attend(), *(heads(size=40) for _ in range(3))
    yield "attention across", attend(), heads(50), heads(), heads()
    yield "attention decoding", attend(), *(heads(length).detach() for length in (1, 2000, 2000))
    yield "attention long", attend(), *(heads(2000, count=1).detach() for _ in range(3))
    yield "attention long dropout", attend(dropout_p=0.1), *(heads(1000) for _ in range(3))
    yield "attention many", attend(), *(heads(1000, count=40) for _ in range(3))
    yield "attention float", attend(is_causal=True), *(heads(dtype=torch.float32) for _ in range(3))
    yield "attention float wide", attend(), *(heads(size=256, dtype=torch.float32) for _ in range(3))
    yield "attention float inference", attend(), *(heads(dtype=torch.float32).detach() for _ in range(3))
    yield "attention masked", attend(), heads(), heads(), heads(), x(2, 1, 200, 200, dtype=torch.bool)
    yield "attention masked wide", attend(), *(heads(size=128) for _ in range(3)), x(2, 1, 200, 200, dtype=HALF)
    yield "attention masked widest", attend(), *(heads(size=256) for _ in range(3)), x(2, 1, 200, 200, dtype=HALF)
    yield "attention masked 80", attend(), *(heads(size=80) for _ in range(3)), x(2, 1, 200, 200, dtype=HALF)
    yield "attention biased", attend(), heads(), heads(), heads(), w(2, 3, 200, 200, dtype=HALF)
    yield "attention double", attend(is_causal=True), *(heads(dtype=torch.float64) for _ in range(3))
    if RELEASE >= (2, 5):
        yield "attention grouped", attend(enable_gqa=True), heads(count=6), heads(), heads()
        yield (
            "attention grouped decoding",
            attend(enable_gqa=True),
            *(heads(*s).detach() for s in ((1, 64, 6), (2000,), (2000,))),
        )


def recurrences():
    for name, gates in (("lstm", 4), ("gru", 3)):
        for biases in (2, 0):
            state = (w(30, 48), w(30, 48)) if name == "lstm" else w(30, 48)
            weights = w(gates * 48, 32), w(gates * 48, 48), *(w(gates * 48) for _ in range(biases))
            yield f"{name} cell with {biases} biases", getattr(torch, f"{name}_cell"), w(30, 32), state, *weights
    with torch.backends.cudnn.flags(enabled=False):
        yield "LSTM", torch.nn.LSTM(32, 48, 2, bidirectional=True).cuda(), w(3, 30, 32)


def encoders():
    def inferring(layer, inputs, **options):
        layer.cuda().eval()
        return torch.no_grad()(lambda source: layer(*[source] * inputs, **options))

    def attention(width=128):
        return torch.nn.MultiheadAttention(width, 4, batch_first=True)

    def encoder(**options):
        return torch.nn.TransformerEncoderLayer(128, 4, 300, batch_first=True, **options)

    padding = x(3, 50, dtype=torch.bool)
    yield "attention layer", inferring(attention(), 3, need_weights=False), x(3, 50, 128)
    yield "attention layer with weights", inferring(attention(), 3), x(3, 50, 128)
    yield "attention layer odd", inferring(attention(72), 3, need_weights=False), x(3, 50, 72)
    yield "encoder layer", inferring(encoder(), 1), x(3, 50, 128)
    yield "encoder layer normed first", inferring(encoder(norm_first=True, activation="gelu"), 1), x(3, 50, 128)
    yield "encoder layer padded", inferring(encoder(), 1, src_key_padding_mask=padding), x(3, 50, 128)


def without_rules():
    """These run torch's own host code on the virtual GPU too."""

    def nested(*shape, **options):
        return torch.nested.as_nested_tensor([x(rows, *shape) for rows in (50, 9, 31)], **options)

    def through_a_layer(rows):
        return torch.nested.to_padded_tensor(F.gelu(F.linear(rows, x(48, 128))), 0.0)

    layer = torch.nn.TransformerEncoderLayer(128, 4, 300, batch_first=True).cuda().eval()
    yield "ctc_loss", lambda scores: F.ctc_loss(scores, ids(4, 12), [50] * 4, [12, 3, 7, 9]), w(50, 4, 32)
    yield "nested layer", through_a_layer, nested(128)
    yield "nested encoder layer", torch.no_grad()(layer), nested(128)


def optimisers():
    def weights():
        made = [w(300, 70), w(70), w(2000, 70)]
        for weight in made:
            weight.grad = torch.zeros_like(weight)
        return made

    def twice(optimiser):
        optimiser.step()
        optimiser.step()

    yield "SGD", twice, torch.optim.SGD(weights(), 0.1, momentum=0.9, weight_decay=0.1)
    yield "AdamW", twice, torch.optim.AdamW(weights())
    yield "AdamW looped", twice, torch.optim.AdamW(weights(), foreach=False)
    yield "AdamW fused", twice, torch.optim.AdamW(weights(), fused=True)
    yield "RMSprop", twice, torch.optim.RMSprop(weights())
    yield "clip_grad_norm_", torch.nn.utils.clip_grad_norm_, weights(), 1.0


def forward_and_backward(function, inputs):
    result = function(*inputs)
    output = result[0] if isinstance(result, tuple) else result
    if getattr(output, "requires_grad", False):
        wanted = [each for each in inputs if getattr(each, "requires_grad", False)]
        torch.autograd.grad(output, wanted, torch.zeros_like(output))


FAMILIES = products, reductions, orderings, normalisations, losses, indexing, elementwise, copies, images, attention
# Backward's own thread lets go of the last tensors a moment before or after the caller does.
with torch.autograd.set_multithreading_enabled(False):
    for family in (*FAMILIES, convolutions, recurrences, encoders, without_rules, optimisers):
        for name, function, *inputs in family():
            with recorded(name):
                forward_and_backward(function, inputs)
