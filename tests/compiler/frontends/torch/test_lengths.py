"""One compiled size serves every shorter call, and sizes may depend on the data."""

import copy
import subprocess

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tosakit
from tests.compiler.frontends.torch.varying import Model, check, loaded, seeded
from tests.environment import require_tool

TABLE = seeded(12, 4)


@pytest.fixture(autouse=True)
def same_weights():
    torch.manual_seed(0)


def compiled(model, axes, **bounds):
    return tosakit.compile(loaded(model, axes, **bounds), threads=1)


def conformer(m, x):
    x = m.project(m.subsample(x[:, None]).transpose(1, 2).flatten(2))
    x = m.layer(x)
    x = x + F.silu(m.depthwise(F.glu(m.pointwise(x.mT), 1))).mT
    return x, torch.cat([x.mean(1), x.amax(1)], 1), x[:, -1]


def conformer_model():
    return Model(
        conformer,
        subsample=nn.Sequential(nn.Conv2d(1, 4, 3, 2), nn.ReLU(), nn.Conv2d(4, 4, 3, 2)),
        project=nn.Linear(12, 16),
        layer=nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True),
        pointwise=nn.Conv1d(16, 32, 1),
        depthwise=nn.Conv1d(16, 16, 7, padding=3, groups=16),
    )


def test_a_conformer_takes_any_length_that_its_windows_fit():
    model = conformer_model()
    module = loaded(model, ("batch", "time", 16), batch=2, time=80)
    encoder = tosakit.compile(module, threads=2)
    assert len(module.signatures) == 1
    check(encoder, model, [seeded(*shape, 16) for shape in ((2, 80), (1, 7), (1, 10), (2, 11), (5, 57))])
    for length in (0, 6, 81):
        with pytest.raises(tosakit.Error, match="any 'time' from 7 to 80"):
            encoder(seeded(1, length, 16))


def test_a_backward_lstm_starts_at_the_true_end():
    def body(m, x):
        y, (hidden, cell) = m.lstm(x)
        return y, hidden, cell

    model = Model(body, lstm=nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True))
    inputs = [seeded(*shape, 6) for shape in ((3, 20), (1, 1), (2, 7), (4, 19))]
    check(compiled(model, ("batch", "time", 6), batch=3, time=20), model, inputs)


@pytest.mark.slow
def test_an_image_may_have_any_height_and_width():
    def body(m, x):
        low = m.down(F.max_pool2d(m.first(x), 2))
        return F.interpolate(low, scale_factor=2, mode="bilinear"), F.adaptive_avg_pool2d(low, (1, 3))

    model = Model(body, first=nn.Conv2d(16, 16, 3, padding=1), down=nn.Conv2d(16, 2, 3, 1, 1, padding_mode="reflect"))
    inputs = [seeded(1, 16, *shape) for shape in ((48, 32), (4, 4), (20, 32), (31, 17))]
    check(compiled(model, (1, 16, "h", "w"), h=48, w=32), model, inputs)


def test_state_holds_nothing_from_past_the_length():
    def stream(m, x):
        joined = torch.cat([m.tail, x], 2)
        m.tail = joined[..., -2:]
        return m.conv(joined)

    model = Model(stream, conv=nn.Conv1d(4, 4, 3), tail=nn.Buffer(torch.zeros(1, 4, 2)))
    inputs = [seeded(1, 4, length) for length in (16, 5, 1, 9)]
    check(compiled(model, (1, 4, "time"), time=16), copy.deepcopy(model), inputs, is_stateful=True)


@pytest.mark.parametrize(
    ("body", "is_split"),
    [
        (lambda x: (x @ TABLE.T).softmax(1).T, True),
        (lambda x: x[torch.arange(x.shape[0])], True),
        (lambda x: x - x.mean(0), False),
        (lambda x: x + torch.arange(x.shape[0])[:, None], False),
        (lambda x: x + TABLE[: x.shape[0]], False),
        (lambda x: x / x.shape[0], False),
        (lambda x: x[:6], False),
        (lambda x: x * 2 if x.shape[0] < 6 else x, False),
        (lambda x: x.T.reshape(-1, 4), False),
        (lambda x: x.cumsum(0), False),
    ],
)
def test_a_batch_above_the_bound_is_split_only_if_its_items_are_independent(body, is_split):
    model = compiled(body, ("batch", 4), batch=4)
    check(model, body, [seeded(count, 4) for count in ((3, 4, 5, 11) if is_split else (3,))])
    if not is_split:
        with pytest.raises(tosakit.Error, match=r"no compiled size takes x\[7, 4\]"):
            model(seeded(7, 4))


def test_a_model_that_decides_by_its_length_is_traced_for_each_outcome():
    def model(x):
        return x + 1 if x.shape[0] > 1 else x - 1, x * 2 if x.shape[0] % 2 else x, x.squeeze()

    module = loaded(model, ("time", 2), time=8)
    assert [signature.function for signature in module.signatures] == ["main", "main_time7", "main_time1"]
    check(tosakit.compile(module, threads=1), model, [seeded(length, 2) for length in range(1, 9)])


@pytest.mark.slow
def test_an_exported_program_takes_the_lengths_that_it_was_exported_for(tmp_path):
    model = Model(lambda m, x: x.softmax(0) if x.shape[0] > 3 else x)
    program = torch.export.export(model, (seeded(6, 2),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.export.save(program, tmp_path / "m.pt2")
    for source in (program, tmp_path / "m.pt2"):
        executable = compiled(source, ("time", 2), time=9)
        check(executable, model, [seeded(4, 2), seeded(9, 2)])
        with pytest.raises(tosakit.Error, match="any 'time' from 4 to 9"):
            executable(seeded(3, 2))


def state_that_grows(m, x):
    m.last.copy_(x)
    return m.last


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: sum(x[i] for i in range(len(x))), f"fixes the size of 'time' at {__file__}"),
        (lambda x: torch.fft.rfft(x, dim=0).abs(), r"aten\.fft_rfft.*'time'"),
        (lambda x: x.repeat_interleave((x[:, 0] > 0).long(), 0), r"repeat_interleave.*torch\._check"),
        (Model(state_that_grows, last=nn.Buffer(torch.zeros(8, 2))), r"state .* would become f32\[time, 2\]"),
    ],
)
def test_what_has_no_rule_is_refused_by_name(model, message):
    with pytest.raises(tosakit.Error, match=message):
        loaded(model, ("time", 2), time=8)


def test_an_index_past_the_length_fails_but_unused_memory_trips_no_check():
    def model(x):
        return x[x[:, 0].long()]

    executable = compiled(model, ("time", 1), time=8)
    check(executable, model, [torch.tensor([[2.0], [0], [-1]])], is_stateful=True)
    with pytest.raises(tosakit.Error, match="an index is outside"):
        executable(np.float32([[3], [0], [1]]))


def test_an_assertion_of_the_model_is_kept():
    def model(x):
        torch._assert_async(x.sum() > 0, "the sum must be positive")
        return x * 2

    executable = tosakit.compile(model, (torch.ones(2),), threads=1)
    assert executable(np.float32([3, -1])).tolist() == [6, -2]
    with pytest.raises(tosakit.Error, match="the sum must be positive"):
        executable(np.float32([-3, 1]))


def selections(x):
    rows, counts = x[x[:, 0] > 0.5], (x[:, 1] > 0).long() * 2
    repeated, count = x.repeat_interleave(counts, 0), (x[:, 2] > 0).sum().item()
    torch._check(repeated.shape[0] <= 24)
    torch._check(count >= 0)
    torch._check(count <= 12)
    swapped = x.clone()
    swapped[x[:, 0] > 0.5] = rows.flip(0)
    whole = (x > 0).long() * 3
    return [
        *(rows @ TABLE.T, rows.sum(0), (rows @ rows.T).softmax(1) @ rows, swapped, repeated, TABLE[:count]),
        *((x > 1).nonzero(), x[0].masked_select(x < 0), 7 // whole[whole > 0]),
        *torch.unique(whole + (x > 1), return_inverse=True, return_counts=True),
        torch.unique_consecutive(x > 0),
    ]


def test_sizes_that_depend_on_the_data_come_back_true():
    inputs = [seeded(length, 4) + offset for length, offset in ((12, 0), (12, -9), (12, 9), (5, 0), (1, 0))]
    check(compiled(selections, ("n", 4), n=12), selections, inputs)


def suppressed(boxes, scores, iou_threshold):
    """As torchvision defines it."""
    kept, areas = [], (boxes[:, 2:] - boxes[:, :2]).prod(1)
    for box in scores.argsort(descending=True, stable=True).tolist():
        sides = torch.minimum(boxes[kept, 2:], boxes[box, 2:]) - torch.maximum(boxes[kept, :2], boxes[box, :2])
        shared = sides.clamp(0).prod(1)
        kept += [box] * (not (shared / (areas[kept] + areas[box] - shared) > iou_threshold).any())
    return torch.tensor(kept, dtype=torch.int64)


@pytest.fixture(scope="module")
def nms():
    if not hasattr(torch.ops.torchvision, "nms"):
        schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        op = torch.library.custom_op("torchvision::nms", suppressed, mutates_args=(), schema=schema)
        op.register_fake(lambda x, *_: x.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64))
    return torch.ops.torchvision.nms


COUNT_BOXES = """
#include <stdio.h>
#include <stdlib.h>
#include "net.h"
static float image[3 * 32 * 32], boxes[64 * 5];
int main(void) {
    void *memory = aligned_alloc(NET_MEMORY_ALIGNMENT, NET_MEMORY_BYTES);
    int32_t count = -1;
    if (!fread(image, sizeof image, 1, stdin) || net_init(memory) || net_invoke(memory, image, boxes, &count)) return 1;
    return fwrite(boxes, 5 * sizeof(float), count, stdout) != (size_t)count;
}
"""


def test_a_detector_returns_its_true_number_of_boxes_in_python_and_in_c(nms, tmp_path):
    def detect(m, x):
        rows = m.head(F.silu(m.stem(x))).flatten(2)[0].T
        centres, halves, scores = m.grid + rows[:, :2].tanh(), rows[:, 2:4].exp(), rows[:, 4].sigmoid()
        is_likely = scores > 0.5
        boxes, scores = torch.cat([centres - halves, centres + halves], 1)[is_likely], scores[is_likely]
        return torch.cat([boxes, scores[:, None]], 1)[nms(boxes, scores, 0.2)]

    grid = nn.Buffer(torch.cartesian_prod(torch.arange(8.0), torch.arange(8.0)))
    model = Model(detect, stem=nn.Conv2d(3, 8, 4, 4, bias=False), head=nn.Conv2d(8, 5, 1, bias=False), grid=grid)
    images = [seeded(1, 3, 32, 32), seeded(1, 3, 32, 32).flip(2) * 3, torch.zeros(1, 3, 32, 32)]
    assert [len(model(image)) > 5 for image in images] == [True, True, False]
    module = tosakit.load(model, (images[0],))
    check(tosakit.compile(module, threads=1), model, images)

    require_tool("cc")
    tosakit.export(module, tmp_path, emit="c", name="net", threads=1)
    (tmp_path / "main.c").write_text(COUNT_BOXES)
    subprocess.run(["cc", "main.c", "libnet.a", "-lm", "-o", "detect"], cwd=tmp_path, check=True)
    for image in images:
        written = subprocess.run(tmp_path / "detect", input=image.numpy().tobytes(), capture_output=True, check=True)
        np.testing.assert_allclose(np.frombuffer(written.stdout, np.float32).reshape(-1, 5), model(image), 1e-4, 1e-4)


@pytest.mark.slow
def test_every_tool_takes_a_module_with_lengths(tmp_path):
    model, x = conformer_model(), seeded(1, 33, 16)
    module, expected = loaded(model, ("batch", "time", 16), batch=2, time=80), model(x)[0].numpy()
    module.save(tmp_path / "m.mlirbc")
    calibration = [seeded(1, length, 16) for length in range(20, 80, 4)]
    for variant, options, tolerance in (
        (tmp_path / "m.mlirbc", {"backend": "iree"}, 1e-4),
        (tosakit.quantize(module, "int8-dynamic"), {}, 0.1),
        (tosakit.quantize(module, "int16", calibration), {}, 0.1),
    ):
        got = tosakit.compile(variant, threads=1, **options)(x)[0]
        np.testing.assert_allclose(got, expected, 0, tolerance, strict=True)
    result = tosakit.verify(model, (x,), dims={"x": ("_", "time", "_")}, sizes={"time": 80}, pad="time", threads=1)
    assert (result.verdict, result.calls) == ("match", 12)
    assert "at the bounds" in str(tosakit.cost(module))
    assert tosakit.profile(module, inputs=[x.numpy()], threads=1).seconds > 0
