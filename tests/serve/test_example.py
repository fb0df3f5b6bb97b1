"""The example of a batched model behind FastAPI."""

from pathlib import Path

from tests.support import run_driver


def test_the_example_checks_its_answers(tmp_path):
    source = (Path(__file__).parents[2] / "examples" / "batched_model.py").read_text()

    assert "All 297 answers are the model's" in run_driver(tmp_path, source)[0]
