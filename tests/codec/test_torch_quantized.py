"""Skipped without torch; `test_oldest_libraries` runs these where there is one."""

import warnings

import pytest

from federation import CorruptDataError, LimitError, needs
from federation.errors import EncodingError
from tests.codec.helpers import Call, encoded, likeness, round_trip

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.ao import quantization  # noqa: E402

from federation.codec.libraries.torch_quantized import (  # noqa: E402
    build_packed_cell,
    build_packed_linear,
    build_quantized,
)

pytestmark = pytest.mark.filterwarnings("ignore")

GRID = torch.arange(15.0).reshape(3, 5) / 4
IMAGES = torch.arange(96.0).reshape(2, 3, 4, 4).sin()
SCALES, ZEROS = torch.tensor([0.5, 1, 2], dtype=torch.float64), torch.tensor([0, 1, 2])
WHOLE_BYTES, PACKED = [torch.qint8, torch.quint8, torch.qint32], [torch.quint4x2, torch.quint2x4]
WEIGHT = torch.quantize_per_tensor(GRID, 0.5, 0, torch.qint8)


@pytest.mark.parametrize(
    "tensor",
    [
        *(torch.quantize_per_tensor(GRID, 0.3, 1, dtype) for dtype in WHOLE_BYTES + PACKED),
        *(torch.quantize_per_channel(GRID, SCALES, ZEROS, 0, dtype) for dtype in WHOLE_BYTES),
        *(torch.quantize_per_channel(GRID, SCALES.float(), ZEROS / 2, 0, dtype) for dtype in [torch.quint8, *PACKED]),
        torch.quantize_per_channel(IMAGES.to(memory_format=torch.channels_last), SCALES, ZEROS, 1, torch.qint8),
        *(WEIGHT.T, WEIGHT[1, 1], WEIGHT[1:], WEIGHT[:0]),
    ],
    ids=lambda tensor: f"{tensor.dtype} {tensor.qscheme()}",
)
def test_a_quantized_tensor_arrives_equal(tensor):
    received = round_trip(tensor)
    assert (received.dtype, received.qscheme(), received.stride()) == (tensor.dtype, tensor.qscheme(), tensor.stride())
    assert received.int_repr().equal(tensor.int_repr())
    if tensor.dtype in WHOLE_BYTES or tensor.qscheme() == torch.per_tensor_affine:  # torch can dequantize no other.
        assert received.dequantize().equal(tensor.dequantize())
    assert likeness(received) == likeness(tensor)


def test_the_rest_of_a_packed_byte_stays_behind():
    def packed(secret):
        return torch.quantize_per_tensor(torch.tensor([1.0, secret]), 1.0, 0, torch.quint4x2)

    assert encoded(packed(5)[:1]).data == encoded(packed(9)[:1]).data
    with pytest.raises(EncodingError, match="view of a torch.quint4x2 tensor"):
        encoded(torch.quantize_per_tensor(GRID, 1.0, 0, torch.quint4x2)[0, 1:])


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.bag = nn.Embedding(5, 4), nn.EmbeddingBag(5, 4)
        self.lstm, self.gru, self.cell = nn.LSTM(4, 3, 2, bidirectional=True), nn.GRU(6, 4), nn.LSTMCell(4, 4)
        self.linear = nn.Linear(4, 2, bias=False)

    def forward(self):
        words = torch.tensor([0, 3, 4])
        vectors = self.embedding(words) + self.bag(words, torch.arange(3))
        return self.linear(self.cell(self.gru(self.lstm(vectors[:, None])[0])[0][:, 0])[0])


def dynamic(config):
    configs = dict.fromkeys(["lstm", "gru", "cell", "linear"], config)
    configs["embedding"] = quantization.float_qparams_weight_only_qconfig
    configs["bag"] = quantization.float_qparams_weight_only_qconfig_4bit
    return quantization.quantize_dynamic(Layers(), configs), ()


def static(config):
    layers = nn.Conv2d(3, 2, 2), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(18, 2)
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    model.qconfig = config
    (observed := quantization.prepare(model))(IMAGES)
    return quantization.convert(observed), (IMAGES,)


@pytest.mark.parametrize(
    ("make", "config"),
    [
        (dynamic, quantization.default_dynamic_qconfig),
        (dynamic, quantization.per_channel_dynamic_qconfig),
        (dynamic, quantization.float16_dynamic_qconfig),
        (static, quantization.default_qconfig),
        (static, quantization.default_per_channel_qconfig),
    ],
)
def test_a_quantized_models_state_dict_loads(make, config):
    (ours, inputs), (theirs, _) = make(config), make(config)
    state = theirs.state_dict()
    assert (needs(state).allow, needs(state).code) == ([], [])
    received = round_trip(state)
    assert (list(received), received._metadata) == (list(state), state._metadata)
    assert likeness(received) == likeness(theirs.state_dict()) != likeness(ours.state_dict())
    ours.load_state_dict(received)
    assert ours(*inputs).equal(theirs(*inputs))


with warnings.catch_warnings(action="ignore"):
    LINEAR, BYTES = torch.ops.quantized.linear_prepack(WEIGHT, None), torch.zeros(3, 5, dtype=torch.uint8)
    HALF = torch.ops.quantized.linear_prepack_fp16(GRID, None)


@pytest.mark.parametrize(
    "forged",
    [
        Call(build_quantized, "uint8", (3, 5), BYTES, 1.0, 0, None),
        Call(build_quantized, "qint32", (3, 5), BYTES, 1.0, 0, None),
        Call(build_quantized, "qint8", (4, 5), BYTES, 1.0, 0, None),
        Call(build_quantized, "qint8", (3, 5), BYTES.to("meta"), 1.0, 0, None),
        Call(build_quantized, "quint4x2", (11,), BYTES[0], 1.0, 0, None),
        Call(build_quantized, "qint8", (3, 5), BYTES, SCALES, ZEROS, 1),
        Call(build_quantized, "qint8", (3, 5), BYTES, SCALES, ZEROS, -2),
        Call(build_quantized, "qint8", (3, 5), BYTES, SCALES, ZEROS[:2], 0),
        Call(build_quantized, "qint8", (3, 5), BYTES, SCALES, ZEROS.byte(), 0),
        Call(build_packed_linear, WEIGHT, torch.ones(2)),
        Call(build_packed_linear, GRID, torch.ones(2)),
        Call(build_packed_linear, GRID.half(), None),
        Call(build_packed_linear, GRID.to("meta"), None),
        Call(build_packed_linear, WEIGHT[0], None),
        Call(build_packed_linear, torch.quantize_per_channel(GRID.T, SCALES, ZEROS, 1, torch.qint8), None),
        Call(build_packed_cell, [LINEAR], [], False),
        Call(build_packed_cell, [LINEAR, HALF], [], False),
        Call(build_packed_cell, [LINEAR, LINEAR], [torch.ones(3), torch.ones(2)], False),
    ],
)
def test_forged_ones_are_refused(forged):
    stream = encoded(forged)
    with pytest.raises(CorruptDataError, match="malformed quantized tensor"):
        stream.decoded()


@pytest.mark.parametrize("convert", [torch.clone, lambda each: torch.quantize_per_tensor(each, 1.0, 0, torch.qint8)])
def test_a_weight_may_not_grow_far_when_it_is_packed(convert):
    with pytest.raises(LimitError, match="times its size"):
        round_trip(Call(build_packed_linear, convert(torch.ones(500_000, 1)), None))
    for shape in (1000, 1), (1, 500_000):
        packed = round_trip(Call(build_packed_linear, convert(torch.ones(shape)), None))
        assert packed.__getstate__()[0][0].shape == shape
