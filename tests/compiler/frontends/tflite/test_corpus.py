"""Published models against LiteRT, and on the inputs that their publishers labelled."""

import wave

import numpy as np
import pytest
from PIL import Image

import tosakit

slow = pytest.mark.slow

QUICK = "aeq_sdpa_composite litert_group_norm_offset_buffers mlperf_kws_int8 mww_vad_v2 tflm_keyword_svdf"
MATCHING = """
    aeq_mnist_per_channel_fc_int8 aeq_toy_llm_kv_cache basic_pitch coral_deeplabv3_dm05_uint8
    coral_mobilenet_v1_025_uint8 coral_mobilenet_v2_int8 coral_movenet_lightning deeplabv3_f32 dtln_1_f32
    hand_keypoint_classifier lyra_quantizer mlperf_ad_f32 mlperf_ad_int8 mlperf_resnet_f32 mlperf_resnet_int8
    mlperf_vww_f32 mlperf_vww_int8 mobilenet_v1_025_f32 mp_face_detection_short mp_face_detection_sparse
    mp_hand_landmark_lite mp_selfie_segmentation ssd_mobilenet_v1_uint8 text_classifier_movie_review
    tflm_dtln_int8 tflm_hello_world_int8 tflm_micro_speech tflm_micro_speech_lstm tflm_mnist_lstm_f32
    tflm_mnist_lstm_int8 tflm_seanet_conv_int16 litert_qwen_fc_blockwise mlperf_kws_hybrid litert_attn_einsum_int16
"""
# These mix floats and integers, so LiteRT's own kernels disagree on them.
MIXED = "lyra_gan_decoder ocr_captcha_bilstm_hybrid yamnet"
CONSTANT_OUTPUTS = "ambiq_speaker_id_int16 mww_hey_jarvis_v2"
FOREIGN_OPS = {
    "coral_posenet_decoder": ["PosenetDecoderOp"],
    "mp_face_landmark_attention": ["Landmarks2TransformMatrix", "TransformLandmarks", "TransformTensorBilinear"],
    "planestrike_tf_agents": ["FlexMultinomial"],
    "tflm_audio_preprocessor": ["SignalWindow", "SignalRfft", "SignalFilterBank", "SignalPCAN"],
}


@pytest.fixture
def model(corpus):
    return lambda name: corpus / "models" / f"{name}.tflite"


@pytest.fixture
def inputs(corpus):
    return corpus / "inputs"


def test_every_model_is_tested(corpus):
    tested = " ".join([QUICK, MATCHING, MIXED, CONSTANT_OUTPUTS, *FOREIGN_OPS, "tflm_person_detect"]).split()
    assert sorted(tested) == sorted(path.stem for path in (corpus / "models").glob("*.tflite"))


@pytest.mark.parametrize("name", [*QUICK.split(), *(pytest.param(name, marks=slow) for name in MATCHING.split())])
def test_matches_litert(model, name):
    result = tosakit.verify(model(name))
    assert result.verdict == "match", str(result)


@slow
@pytest.mark.parametrize("name", MIXED.split())
def test_is_close_to_litert(model, name):
    result = tosakit.verify(model(name))
    assert result.ok, str(result)


@slow
@pytest.mark.parametrize("name", CONSTANT_OUTPUTS.split())
def test_matches_in_every_layer_where_the_outputs_prove_little(model, name):
    result = tosakit.verify(model(name), layers=True)
    assert result.verdict == "match", str(result)
    assert any("proves little" in warning for warning in result.warnings)
    assert any(check.extent for check in result.layers)


@pytest.mark.parametrize(("name", "ops"), FOREIGN_OPS.items())
def test_foreign_ops_are_refused_by_name(model, name, ops):
    with pytest.raises(tosakit.Error) as caught:
        tosakit.load(model(name))
    assert [op for op in ops if f"{op} (custom)" not in str(caught.value)] == []


def photograph(path, executable):
    """The small models are so unsure that a smoother resize changes their answer, in LiteRT too."""
    (spec,) = executable.inputs
    pixels = np.asarray(Image.open(path).convert("RGB").resize(spec.shape[2:0:-1], Image.Resampling.NEAREST))[None]
    return pixels if spec.dtype == np.uint8 else pixels / np.float32(127.5) - 1


def test_person_detection_which_litert_rejects(model, inputs):
    detect = tosakit.compile(model("tflm_person_detect"))
    images = [np.asarray(Image.open(inputs / f"{name}.bmp")).view(np.int8) for name in ("no_person", "person")]
    assert [detect(image.reshape(1, 96, 96, 1)).argmax() for image in images] == [0, 1]


@slow
@pytest.mark.parametrize(
    ("name", "portrait"),
    [
        ("mobilenet_v1_025_f32", "military uniform"),
        ("coral_mobilenet_v2_int8", "military uniform"),
        ("coral_mobilenet_v1_025_uint8", "academic gown, academic robe, judge's robe"),  # LiteRT's answer too
    ],
)
def test_photographs(model, inputs, name, portrait):
    classify = tosakit.compile(model(name))
    labels = (inputs / "imagenet_labels.txt").read_text().splitlines()
    found = [labels[classify(photograph(inputs / x, classify)).argmax()] for x in ("grace_hopper.bmp", "burger.jpg")]
    assert found == [portrait, "cheeseburger"]


@slow
def test_cats_and_dogs(model, inputs):
    detect = tosakit.compile(model("ssd_mobilenet_v1_uint8"))
    _, classes, scores, _ = detect(photograph(inputs / "cats_and_dogs.jpg", detect))
    assert set(classes[scores > 0.5]) == {16, 17}


@slow
@pytest.mark.parametrize("name", ["tflm_mnist_lstm_f32", "tflm_mnist_lstm_int8"])
def test_digits(model, inputs, name):
    classify = tosakit.compile(model(name))
    (spec,) = classify.inputs
    for digit in range(10):
        image = np.asarray(Image.open(inputs / f"mnist_{digit}.png").convert("L"), np.float32)[None] / 255
        classify.reset()
        assert classify(spec.quantize(image) if spec.scale else image).argmax() == digit


@slow
def test_yes_and_no(model, inputs):
    listen = tosakit.compile(model("tflm_micro_speech_lstm"))
    for label, word in enumerate(["yes", "no"]):
        listen.reset()
        assert listen(np.load(inputs / f"micro_speech_lstm_{word}.npy").reshape(1, 49, 257)).argmax() == label


@slow
def test_speech(model, inputs):
    with wave.open(str(inputs / "speech.wav")) as file:
        samples = np.frombuffer(file.readframes(15600), "<i2") / np.float32(32768)
    assert tosakit.compile(model("yamnet"))(samples).argmax() == 0


@slow
def test_golden_outputs(model, inputs):
    denoise, convolve = (tosakit.compile(model(name)) for name in ("tflm_dtln_int8", "tflm_seanet_conv_int16"))
    got = denoise(np.load(inputs / "tflm_dtln_input.npy").reshape(1, 1, 257))
    # It comes from TFLite Micro's kernels, and LiteRT's reference kernels are two steps from it as well.
    assert np.abs(got.ravel().astype(int) - np.load(inputs / "tflm_dtln_golden.npy").ravel()).max() <= 2
    x, golden = (
        np.loadtxt(inputs / f"seanet_conv0_{name}_int16.csv", np.int16, delimiter=",") for name in ("input0", "golden")
    )
    np.testing.assert_array_equal(convolve(x.reshape(1, 8, 166, 2)).ravel(), golden)
