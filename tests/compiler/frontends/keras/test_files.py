"""A model file does nothing to the machine, and one of Keras 2 computes what it did there."""

import json

import numpy as np
import pytest

import tosakit
from tests.compiler.frontends.keras.agreement import assert_close, random
from tosakit.compiler.frameworks.keras.reference import KerasReference


@pytest.mark.parametrize("place", ["signature", "initializer", "branch"])
@pytest.mark.parametrize("op", ["WriteFile", "ReadFile", "PrintV2", "SaveV2"])
def test_a_saved_model_that_touches_a_file_is_refused_before_it_runs(tf, tmp_path, op, place):
    mark, model = str(tmp_path / "mark"), tf.Module()

    def touch():
        {
            "WriteFile": lambda: tf.io.write_file(mark, "text"),
            "ReadFile": lambda: tf.io.read_file(mark),
            "PrintV2": lambda: tf.print(1, output_stream=f"file://{mark}"),
            "SaveV2": lambda: tf.raw_ops.SaveV2(prefix=mark, tensor_names=["a"], shape_and_slices=[""], tensors=[1]),
        }[op]()
        return tf.constant(0.0)

    class Table(tf.saved_model.experimental.TrackableResource):
        def _create_resource(self):
            return tf.constant(0)

        def _initialize(self):
            return touch() if place == "initializer" else tf.constant(0)

    @tf.function(input_signature=[tf.TensorSpec([])], autograph=False)
    def serve(x):
        return x + (touch() if place == "signature" else tf.cond(x < 9, touch, lambda: x) if place == "branch" else 1)

    model.table = Table()
    tf.saved_model.save(model, tmp_path / "model", serve)
    for call in (tosakit.load, KerasReference):
        with pytest.raises(tosakit.Error, match=f"can reach files or the network: {op}"):
            call(tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.filterwarnings("ignore")
def test_a_graph_of_tensorflow_1_may_only_restore_its_variables(tf, tmp_path):
    v1 = tf.compat.v1
    for name in ("plain", "saving"):
        with tf.Graph().as_default(), v1.Session() as session:
            x, scale, saver = (
                v1.placeholder("float32", (2,)),
                v1.get_variable("v", initializer=[2.0, 3.0]),
                v1.train.Saver(),
            )
            session.run(scale.initializer)
            with tf.control_dependencies(
                [x.graph.as_graph_element(saver.saver_def.save_tensor_name)] * (name == "saving")
            ):
                y = x * scale
            builder = v1.saved_model.Builder(str(tmp_path / name))
            signatures = {"serving_default": v1.saved_model.predict_signature_def({"x": x}, {"y": y})}
            builder.add_meta_graph_and_variables(session, ["serve"], signatures, saver=saver)
            builder.save()
    assert_close(KerasReference(tmp_path / "plain")(np.float32([1, 2])), np.float32([2, 6]))
    with pytest.raises(tosakit.Error, match="SaveV2"):
        tosakit.load(tmp_path / "saving")


def layer(kind, name, *nodes, **config):
    return {"class_name": kind, "name": name, "config": {"name": name, **config}, "inbound_nodes": list(nodes)}


def functional(name, layers, *nodes):
    ends = {"input_layers": [[layers[0]["name"], 0, 0]], "output_layers": [[layers[-1]["name"], 0, 0]]}
    return layer("Functional", name, *nodes, layers=layers, **ends)


def keras2_file(path, *layers, shape=(None, 3, 4)):
    """As Keras 2 writes a model that has no weights."""
    import h5py  # it comes with Keras

    with h5py.File(path, "w") as file:
        model = functional("model", [layer("InputLayer", "x", batch_input_shape=shape, dtype="float32"), *layers])
        file.attrs.update(keras_version="2.13.1", model_config=json.dumps(model))
        file.create_group("model_weights").attrs["layer_names"] = np.array([], "S1")
    return path


def test_a_file_of_keras_2_computes_what_it_did_there(keras, tmp_path):
    backwards = {
        "class_name": "__tuple__",
        "items": [{"class_name": "__ellipsis__"}, {"start": None, "stop": None, "step": -1}],
    }
    inner = [
        layer("InputLayer", "z", batch_input_shape=[None, 3, 4], dtype="float32"),
        layer("Activation", "gate", [["z", 0, 0, {}]], activation="hard_sigmoid"),
    ]
    path = keras2_file(
        tmp_path / "m.h5",
        layer("TFOpLambda", "split", ["x", 0, 0, {"num_or_size_splits": 2, "axis": -1}], function="split"),
        layer("SlicingOpLambda", "flip", ["split", 0, 0, {"slice_spec": backwards}], function="__operators__.getitem"),
        layer(
            "TFOpLambda",
            "less",
            ["_CONSTANT_VALUE", -1, 2.0, {"y": ["split", 0, 1], "name": None}],
            function="math.subtract",
        ),
        layer("TFOpLambda", "join", [["less", 0, 0, {"axis": 2}], ["flip", 0, 0, {"axis": 2}]], function="concat"),
        functional("inner", inner, [["join", 0, 0, {}]]),
        layer("SpatialDropout1D", "drop", [["inner", 1, 0, {}]], rate=0.5, noise_shape=None, trainable=True),
        layer("Softmax", "both", [["drop", 0, 0, {}]], axis=[1, 2]),
    )
    x = random(1, 3, 4)
    powers = np.exp(np.clip(0.2 * np.concatenate([2 - x[..., 2:], x[..., 1::-1]], 2) + 0.5, 0, 1))
    assert_close(tosakit.compile(path)(x), powers / powers.sum())


@pytest.mark.parametrize(
    "function", ["io.write_file", "numpy_function", "math.__loader__", "raw_ops.ReadFile", "nn.experimental"]
)
def test_keras_2_calls_only_functions_that_compute(keras, tmp_path, function):
    path = keras2_file(tmp_path / "m.h5", layer("TFOpLambda", "call", ["x", 0, 0, {}], function=function))
    with pytest.raises(tosakit.Error, match=f"will not run.*it calls tf.{function}"):
        tosakit.load(path)


@pytest.mark.parametrize(("kind", "option"), [("IntegerLookup", "vocabulary"), ("TFSMLayer", "filepath")])
def test_a_keras_file_opens_no_other(keras, tmp_path, kind, option):
    (other := tmp_path / "other").write_text("7\n")
    path = keras2_file(tmp_path / "m.h5", layer(kind, "reader", [["x", 0, 0, {}]], **{option: str(other)}))
    with pytest.raises(tosakit.Error, match=r"names another file|needs your own Python code"):
        tosakit.load(path)
