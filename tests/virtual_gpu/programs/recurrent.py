"""Checks of recurrent layers, which go through cuDNN's op."""

import copy
import io

import torch
from checks import check, refusal
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

STEPS, BATCH, INPUTS, WIDTH = 50, 64, 256, 768


def requested(when="current"):
    return torch.cuda.memory_stats()[f"requested_bytes.all.{when}"]


def series(dtype=torch.float32):
    return torch.randn(STEPS, BATCH, INPUTS, device="cuda", dtype=dtype)


def blocks(tensors):
    return len({tensor.untyped_storage().data_ptr() for tensor in tensors})


def trained(layers, source):
    """Return the output's layout, what forward keeps besides its results, and how the gradients lie."""
    before = requested()
    output, states = layers(source)
    results = [output.data, *(states if isinstance(states, tuple) else [states])]
    kept = requested() - before - sum(each.numel() * each.element_size() for each in results)
    if not torch.is_tensor(output):
        output = pad_packed_sequence(output)[0]
    output.sum().backward()
    weights = list(layers.parameters())
    assert all(weight.grad.shape == weight.shape and weight.grad.dtype == weight.dtype for weight in weights)
    return {
        "output": [*output.shape, str(output.dtype)],
        "kept": kept,
        "blocks": [blocks(weights), blocks(weight.grad for weight in weights)],
    }


@check
def kinds():
    lengths = [STEPS] + [STEPS // 2] * (BATCH - 1)
    return {
        "half": trained(nn.LSTM(INPUTS, WIDTH).cuda().half(), series(torch.half)),
        "tanh": trained(nn.RNN(INPUTS, WIDTH, 4).cuda(), series()),
        "gru": trained(nn.GRU(INPUTS, WIDTH, 4).cuda(), series()),
        "both ways": trained(nn.LSTM(INPUTS, WIDTH, 2, bidirectional=True).cuda(), series()),
        "projected": trained(nn.LSTM(INPUTS, WIDTH, proj_size=INPUTS, bias=False).cuda(), series()),
        "packed": trained(nn.GRU(INPUTS, WIDTH).cuda(), pack_padded_sequence(series(), lengths)),
    }


@check
def autocast():
    with torch.autocast("cuda"):
        return trained(nn.LSTM(INPUTS, WIDTH).cuda(), series())


@check
def dropout():
    layers = nn.GRU(INPUTS, WIDTH, 2, dropout=0.5).cuda()
    return [trained(layers, series())["kept"] for _ in range(2)]


@check
def inference():
    layers, source = nn.LSTM(INPUTS, WIDTH, 2, batch_first=True).cuda().eval(), series()
    before = requested()
    torch.cuda.reset_peak_memory_stats()
    with torch.inference_mode():
        output = layers(source)[0]
    found = {"peak": requested("peak") - before, "strides": output.stride()}
    return {**found, "backward": refusal(lambda: layers(source)[0].sum().backward())}


@check
def scattered_weights():
    """Return what more a call keeps once a weight has left the flat buffer."""
    layers = copy.deepcopy(nn.GRU(INPUTS, WIDTH).cuda())
    layers.flatten_parameters()
    saved = io.BytesIO()
    torch.save(layers.state_dict(), saved)
    saved.seek(0)
    layers.load_state_dict(torch.load(saved))
    flat = trained(layers, series())["kept"]
    layers.weight_hh_l0.data = layers.weight_hh_l0.data.clone()
    return trained(layers, series())["kept"] - flat


@check
def paths():
    def node(layers, source):
        return type(layers(source)[0].grad_fn).__name__

    small = torch.randn(3, 2, 8, device="cuda")
    found = {
        "relu": node(nn.RNN(8, 8, nonlinearity="relu").cuda().double(), small.double()),
        "bfloat16": node(nn.RNN(8, 8).cuda().bfloat16(), small.bfloat16()),
    }
    with torch.backends.cudnn.flags(enabled=False):
        return {**found, "off": node(nn.LSTM(8, 8).cuda(), small)}


@check
def versions():
    return [torch.backends.cudnn.version(), torch.version.cuda]
