"""Files of scikit-learn and LightGBM give their labels and maps as onnxruntime does."""

import json
from importlib.util import find_spec

import numpy as np
import pytest

import moorage
from moorage.cli import main
from tests.support import require
from tests.support.models import assert_close, oracle

pytestmark = pytest.mark.filterwarnings("ignore")

X = np.random.default_rng(0).standard_normal((90, 4), np.float32)
CLASSES = (X[:, 0] > 0).astype(int) + (X[:, 1] > 0.5)
LABELS = {
    "words": np.array(["sétosa", "versicolor", "virginica"])[CLASSES],
    "two words": np.array(["no", "yes", "yes"])[CLASSES],
    "numbers": CLASSES * 7 - 3,
}


@pytest.fixture(scope="module")
def runtime():
    with moorage.Runtime() as runtime:
        yield runtime


def exported(kind, labels, zipmap=True):
    require(all(map(find_spec, ("skl2onnx", "lightgbm", "onnxmltools"))), "the extra `test`")
    import skl2onnx
    from sklearn import (
        ensemble,
        linear_model,
        naive_bayes,
        neural_network,
        pipeline,
        preprocessing,
        svm,
    )

    if kind == "lightgbm":
        import lightgbm
        import onnxmltools as tools

        fitted = lightgbm.LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1).fit(X, labels)
        types = [("X", tools.convert.common.data_types.FloatTensorType([None, 4]))]
        return tools.convert_lightgbm(fitted, initial_types=types, zipmap=zipmap)
    estimator = {
        "linear": pipeline.make_pipeline(
            preprocessing.StandardScaler(), linear_model.LogisticRegression()
        ),
        "forest": ensemble.RandomForestClassifier(5, random_state=0),
        "svm": svm.SVC(),
        "bayes": naive_bayes.GaussianNB(),
        "perceptron": neural_network.MLPClassifier((5,), max_iter=20, random_state=0),
    }[kind]
    return skl2onnx.to_onnx(estimator.fit(X, labels), X[:1], options={"zipmap": zipmap})


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("kind", ["linear", "forest", "svm", "bayes", "perceptron", "lightgbm"])
def test_labels_and_scores_are_onnxruntimes(runtime, kind, labels, zipmap):
    model = exported(kind, LABELS[labels], zipmap)
    with runtime.load(model, backends=["cpu", "reference"]) as network:
        actual = network.run({"X": X[:20]})
    for name, expected in oracle(model, {"X": X[:20]}).items():
        if isinstance(expected, list):
            assert actual[name] == [pytest.approx(row, abs=1e-5) for row in expected]
        else:
            assert_close(actual[name], expected)


def test_a_binding_holds_the_numbers_that_the_labels_name(runtime):
    model = exported("forest", LABELS["words"])
    network = runtime.load(model, backends=["cpu", "reference"], shapes={"X": (5, 4)})
    label, scores = network.outputs.values()
    positions, rows = np.empty(5, np.int64), np.empty((5, 3), np.float32)
    network.bind({"X": X[:5]}, {label.name: positions, scores.name: rows}).run()
    words = [label.labels[position] for position in positions]
    assert [scores.labels[column] for column in rows.argmax(1)] == words
    assert words == network.run({"X": X[:5]})[label.name].tolist()


def test_the_command_line_saves_labels_as_text(tmp_path, capsys):
    model, saved = tmp_path / "model.onnx", tmp_path / "out.npz"
    model.write_bytes(exported("forest", LABELS["words"]).SerializeToString())
    with pytest.raises(SystemExit) as ended:
        main(["run", str(model), "-o", str(saved), "--compare", "reference", "--json"])
    assert not ended.value.code
    assert json.loads(capsys.readouterr().out)["comparison"]["agree"]
    with np.load(saved) as outputs:
        assert outputs["output_label"][0] in LABELS["words"]
        assert outputs["output_probability"].shape == (1, 3)
