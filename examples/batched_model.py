"""Serving: a model that works on batches, behind a FastAPI application.

The model reads handwritten digits. One call of it costs about as much for 32 pictures as for one,
so the requests of many clients are gathered into batches. It needs the extra `serve`, FastAPI and
scikit-learn.

    python examples/batched_model.py                    Serves it, and checks the answers.
    localray serve run batched_model:app -d examples    Serves it. Open http://127.0.0.1:8000/docs
"""

import json
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
from fastapi import FastAPI, HTTPException
from pydantic import BaseModel
from sklearn.datasets import load_digits

from localray import serve

TRAINING = 1500  # Pictures. The others are the requests.
SIDE = 8


def fit():
    """The weights of a linear classifier, with a column for each digit."""
    pictures, digits = load_digits(return_X_y=True)
    return np.linalg.lstsq(pictures[:TRAINING], np.eye(10)[digits[:TRAINING]], rcond=None)[0]


@serve.deployment  # With ray_actor_options={"num_gpus": 0.5}, two replicas would share a GPU.
class Classifier:
    def __init__(self, weights):
        self.weights = weights

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0.02)
    async def classify(self, pictures):
        """It is called with one picture, and runs with a list. A bad one fails only its caller."""
        scores = np.array(pictures).reshape(len(pictures), SIDE * SIDE) @ self.weights
        return [{"digit": int(digit), "batch": len(pictures)} for digit in scores.argmax(axis=1)]


class Picture(BaseModel):
    pixels: list[float]


api = FastAPI(title="Digits")


# The ingress only waits, so it takes no CPU, and admits enough requests to fill the batches.
@serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=100)
@serve.ingress(api)
class Digits:
    def __init__(self, classifier):
        self.classifier = classifier

    @api.post("/classify")
    async def classify(self, picture: Picture):
        try:
            return await self.classifier.classify.remote(picture.pixels)
        except ValueError:
            raise HTTPException(422, f"A picture has {SIDE * SIDE} pixels.") from None


weights = fit()
app = Digits.bind(Classifier.bind(weights))


def main():
    serve.start(http_options={"port": 0})  # Any free port.
    serve.run(app)
    url, opener = f"{serve.get_url()}/classify", build_opener(ProxyHandler({}))

    def ask(pixels):
        body = json.dumps({"pixels": pixels}).encode()
        try:
            with opener.open(Request(url, body, {"Content-Type": "application/json"})) as reply:
                return json.load(reply)
        except HTTPError as error:
            return error.code

    pictures, digits = (column[TRAINING:] for column in load_digits(return_X_y=True))
    with ThreadPoolExecutor(32) as clients:
        refusal, *answers = clients.map(ask, [[1, 2, 3], *pictures.tolist()])

    served = np.array([answer["digit"] for answer in answers])
    assert refusal == 422
    assert (served == (pictures @ weights).argmax(axis=1)).all()
    largest = max(answer["batch"] for answer in answers)
    print(f"All {len(served)} answers are the model's, from batches of up to {largest}.")
    print(f"The model has read {(served == digits).mean():.0%} of the digits right.")


if __name__ == "__main__":
    main()
