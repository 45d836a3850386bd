"""The samples that use PyTorch."""

import runpy

import numpy as np
import pytest

from tests.compiler.frontends.torch.harness import torch
from tests.environment import SAMPLES


@pytest.mark.slow
def test_training_on_compiled_gradients_follows_torch(capsys):
    runpy.run_path(str(SAMPLES / "train_cnn.py"), run_name="__main__")
    _, ours, theirs = np.loadtxt(capsys.readouterr().out.splitlines()[1:]).T
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    assert ours[-1] < 0.7 * ours[0]


def test_generation_follows_torch_token_for_token():
    hf = pytest.importorskip("transformers")
    sample = runpy.run_path(str(SAMPLES / "generate_text.py"))
    torch.manual_seed(0)
    config = hf.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5)
    model = hf.GPT2LMHeadModel(config).eval()
    prompt = list(range(sample["CHUNK"] + 3))
    ours, theirs = (list(sample[name](model, prompt, 12)) for name in ("generate", "generate_in_torch"))
    assert ours == theirs
    assert len(set(ours)) > 3, "a model that repeats one token proves little"
