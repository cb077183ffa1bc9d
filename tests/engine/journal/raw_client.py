"""Sends raw requests, because the SDK would hide a retry and take seconds to notice a restart."""

import numpy as np
from tinker.proto import tinker_public_pb2 as pb

from tests.server import sdk

ADAM_JSON = {"learning_rate": 1e-2}


def forward_backward_body(model_id, seq_id, tokens=sdk.EXAMPLE_TOKENS, weights=None):
    """Returns a serialized request for the cross-entropy of one sequence."""
    targets = pb.Tensor(dtype=pb.DTYPE_INT32, dense=np.int32(tokens[1:]).tobytes())
    bfloat16_ones = np.uint16([0x3F80] * (len(tokens) - 1))
    weights = weights or pb.Tensor(dtype=pb.DTYPE_BFLOAT16, dense=bfloat16_ones.tobytes())
    request = pb.ForwardBackwardRequest(model_id=model_id, seq_id=seq_id, loss_fn="cross_entropy")
    datum = request.data.add(loss_fn_inputs={"target_tokens": targets, "weights": weights})
    datum.model_input.add().encoded_text.tokens = np.int32(tokens[:-1]).tobytes()
    return request.SerializeToString()


class RawClient:
    """A session with one model, whose ids are `session` and `model`."""

    def __init__(self, server, **new_model):
        self.server = server
        self.number = 0  # Of the model's last request.
        self.session = self.post("create_session").json()["session_id"]
        accepted = self.post(
            "create_model",
            session_id=self.session,
            model_seq_id=0,
            base_model=server.model,
            lora_config={"rank": 4},  # It has no seed, so the server's choice of one must last.
            **new_model,
        )
        self.model = self.result(accepted.json()["request_id"]).json()["model_id"]

    def post(self, route, content=None, **body):
        with self.server.http() as http:
            return http.post(route, content=content) if content else http.post(route, json=body)

    def send(self, route, number=None, tokens=sdk.EXAMPLE_TOKENS, **body):
        """Sends the model's next request, or the one with this number, and returns its id."""
        number = number or (self.number + 1)
        self.number = max(number, self.number)
        if route == "forward_backward":
            accepted = self.post(route, forward_backward_body(self.model, number, tokens))
        else:
            accepted = self.post(route, model_id=self.model, seq_id=number, **body)
        return accepted.json()["request_id"]

    def result(self, request_id):
        return self.post("retrieve_future", request_id=request_id)

    def call(self, route, **body):
        return self.result(self.send(route, **body))

    def step(self):
        return self.call("optim_step", adam_params=ADAM_JSON).json()["metrics"]

    def publish(self, **body):
        """Returns the id of a new sampler of the model's weights."""
        reply = self.call("save_weights_for_sampler", sampling_session_seq_id=self.number, **body)
        return reply.json()["sampling_session_id"]

    def sample(self, sampler, prompt=sdk.EXAMPLE_TOKENS):
        """Starts a seeded sample that scores its prompt, and returns the request's id."""
        accepted = self.post(
            "asample",
            sampling_session_id=sampler,
            prompt={"chunks": [{"tokens": prompt}]},
            sampling_params={"max_tokens": 1, "seed": 0},
            prompt_logprobs=True,
        )
        return accepted.json()["request_id"]

    def scores(self, sampler):
        """Returns the bytes of a sample's reply, which are equal only for equal weights."""
        reply = self.result(self.sample(sampler))
        assert reply.headers["content-type"] == "application/x-protobuf", reply.text
        return reply.content
