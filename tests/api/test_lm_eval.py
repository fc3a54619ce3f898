"""Real Granite's log-likelihoods, against those of lm-eval's transformers backend."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support.api import serve_api
from tests.support.models import GRANITE, LASTING_HOME, ensure_pack

pytestmark = pytest.mark.granite

ROOT = Path(__file__).parents[2]
EXPECTED = json.loads((ROOT / "tests/references/lm_eval_scores.json").read_bytes())


def check(scores, mean_error, largest_error):
    ours, theirs = (np.array([s["loglikelihood"] for s in each]) for each in (scores, EXPECTED))
    errors = abs(ours - theirs)
    print(f"mean error {errors.mean():.5f}, largest {errors.max():.5f}")
    assert errors.mean() < mean_error
    assert errors.max() < largest_error
    assert (ours.reshape(-1, 3).argmax(1) == theirs.reshape(-1, 3).argmax(1)).all()


def test_the_request_that_lm_eval_sends_gives_its_log_likelihoods(granite_pack, tmp_path):
    request = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    prompts = [expected["ids"] for expected in EXPECTED]
    with serve_api(tmp_path, "--local", granite_pack) as api:
        response = api.client.completions.create(model=api.model, prompt=prompts, **request)
    scores = []
    for choice, expected in zip(response.choices, EXPECTED, strict=True):
        assert choice.text.startswith(expected["text"])
        answer = slice(expected["context_length"], -1)
        scores.append({"loglikelihood": sum(choice.logprobs.token_logprobs[answer])})
    check(scores, 0.35, 1.2)  # The pack has 8-bit weights, and the reference float32.


@pytest.mark.skipif("REFERENCE_PY" not in os.environ, reason="make test-lm-eval runs it")
def test_lm_eval_itself_agrees_with_transformers_on_exact_weights(tmp_path):
    command = [os.environ["REFERENCE_PY"], "-m", "tests.references.lm_eval_scores"]
    with serve_api(tmp_path, "--local", ensure_pack(GRANITE, "f32", LASTING_HOME)) as api:
        output = subprocess.check_output([*command, api.url, api.model], cwd=ROOT)
    scores = json.loads(output)
    check(scores, 0.001, 0.005)
    assert [s["is_greedy"] for s in scores] == [s["is_greedy"] for s in EXPECTED]
