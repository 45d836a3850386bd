"""Fourier transforms, audio features and detection post-processing, against LiteRT."""

import numpy as np
from flatbuffers import flexbuffers

from tests.compiler.frontends.tflite.harness import Case, Const, Input, Output, Suite, rand

COMPLEX = Output("complex64")


def spectrum(shape, lengths):
    def case(graph):
        z = graph.op("RFFT2D", [Input(rand(shape)), lengths], COMPLEX)
        flat = graph.op("RESHAPE", [z, [-1]], COMPLEX)
        return [graph.op("REAL", [z]), graph.op("IMAG", [z]), graph.op("COMPLEX_ABS", [flat])]

    return case


def complex_casts(graph):
    z = graph.op("CAST", [Input(rand((3,), "int32"))], COMPLEX)
    both = graph.op("TRANSPOSE", [Const(np.array([[1 + 2j, 3 - 4j]], np.complex64)), [1, 0]], COMPLEX)
    return [graph.op("CAST", [z]), graph.op("IMAG", [z]), graph.op("IMAG", [both])]


def spectrogram(squared):
    options = flexbuffers.Dumps({"window_size": 48, "stride": 20, "magnitude_squared": squared})
    return Case("AudioSpectrogram", [Input(rand((130, 2)))], custom_options=options)


def mfcc(rate, low=20):
    limits = {"upper_frequency_limit": 4000, "lower_frequency_limit": low}
    options = flexbuffers.Dumps(limits | {"filterbank_channel_count": 40, "dct_coefficient_count": 13})
    return Case("Mfcc", [Input(rand((1, 3, 257), low=0)), rate], custom_options=options)


BOXES = np.concatenate([rand((40, 2), low=0, high=0.6), rand((40, 2), low=0.4, high=1)], 1)
HALF_OVERLAP = np.array([[0, 0, 1, 1], [0, 0, 1, 2], [3, 3, 2, 2]], np.float32)


def suppression(count, iou, score, sigma=None, boxes=BOXES):
    inputs = [Input(boxes), Input(rand((len(boxes),), low=0, high=1)), np.int32(count), Input(iou), np.float32(score)]
    if sigma is None:
        return Case("NON_MAX_SUPPRESSION_V4", inputs, [Output("int32")] * 2)
    return Case("NON_MAX_SUPPRESSION_V5", [*inputs, np.float32(sigma)], [Output("int32"), Output(), Output("int32")])


def post_process(quantized=False, background=1, **changes):
    options = {"max_detections": 6, "max_classes_per_detection": 1, "num_classes": 3, "nms_score_threshold": 0.1}
    options |= {"nms_iou_threshold": 0.5, "y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0} | changes
    if quantized:  # few distinct scores, so that ties count
        inputs = [
            Input(rand((1, 40, 4), "uint8"), 0.02, 140),
            Input(rand((1, 40, 3 + background), "uint8", 0, 9), 0.1, 0),
            Const(rand((40, 4), "uint8", 60, 160), 0.005, 10),
        ]
    else:
        anchors = rand((40, 4), low=0.3, high=0.7)
        inputs = [Input(rand((1, 40, 6))), Input(rand((1, 40, 3 + background), low=0, high=1)), anchors]
    return Case("TFLite_Detection_PostProcess", inputs, [Output()] * 4, custom_options=flexbuffers.Dumps(options))


test_op = Suite(
    {
        "rfft-1d-padded": spectrum((3, 1, 50), [1, 64]),
        "rfft-2d-cut-and-padded": spectrum((2, 5, 20), [8, 16]),
        "rfft-long": spectrum((2, 1, 2000), [1, 2048]),
        "complex-casts": complex_casts,
        "spectrogram": spectrogram(False),
        "spectrogram-squared": spectrogram(True),
        "mfcc": mfcc(np.int32(16000)),
        "mfcc-rate-as-input": mfcc(Input(np.int32([22050]))),
        "mfcc-band-starts-half-way-between-bins": mfcc(Input(np.int32([10240])), low=50),
        "nms-runs-out": suppression(30, 0.3, 0.4),
        "nms-overlap-at-the-threshold": suppression(3, 0.5, 0, boxes=HALF_OVERLAP),
        "nms-soft": suppression(12, 0.8, 0.2, 0.5),
        "detection-fast-uint8": post_process(quantized=True),
        "detection-fast-several-classes": post_process(background=0, max_classes_per_detection=2),
        "detection-regular-uint8": post_process(quantized=True, use_regular_nms=True),
        "detection-regular-runs-out": post_process(use_regular_nms=True, detections_per_class=1),
    }
).test
