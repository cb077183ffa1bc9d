"""Takes features away from our server, so that it stands for other Tinker servers.

The server reads its quirks from a file at each request, so one process can stand for all of them.
"""

import dataclasses
import struct
from collections import UserDict

# The hosted service has only what Tinker documents, and may silently ignore anything else.
HOSTED = (
    "tinker_losses",
    "adapters_only",
    "no_norm",
    "ignores_kind",
    "ignores_last_n",
    "sampler_weights_only",
    "no_lora_options",
)


def set_quirks(folder, *quirks):
    (folder / "quirks").write_text(" ".join(quirks))
    (folder / "passes").write_text("")


def backward_losses(folder):
    """Returns the name of the loss of each backward pass since the quirks were set."""
    return (folder / "passes").read_text().split()


def take_features_away(folder):
    """Patches the server, in its own process, to follow the quirks in this folder."""
    from tinsmith.core.errors import NotFoundError, UserError, reject_unknown
    from tinsmith.core.lora_options import LORA_OPTIONS_FLAG
    from tinsmith.core.training import Datum, LossSpec
    from tinsmith.engine.engine import Engine
    from tinsmith.engine.session_manager import SessionManager
    from tinsmith.engine.sessions import SessionRegistry
    from tinsmith.server.codecs import training
    from tinsmith.server.futures import FutureRegistry
    from tinsmith.server.routes import sessions as session_routes

    def has(quirk):
        return quirk in (folder / "quirks").read_text().split()

    def replaces(owner):
        """Replaces the owner's function of the same name, which becomes the first argument."""

        def decorate(new):
            original = getattr(owner, new.__name__)
            setattr(owner, new.__name__, lambda *args, **kwargs: new(original, *args, **kwargs))

        return decorate

    def without(mapping, *names):
        return {name: value for name, value in mapping.items() if name not in names}

    @replaces(Engine)
    def forward_backward(original, engine, model_id, data, loss, *, backward):
        data = list(data)
        if has("tinker_losses"):
            reject_unknown(
                "loss",
                [loss.name],
                ["cross_entropy", "importance_sampling", "ppo", "cispo", "dro", "gspo"],
            )
            reject_unknown(
                "setting", loss.config, ["clip_low_threshold", "clip_high_threshold", "beta"]
            )
            if loss.name != "cross_entropy" and "weights" in data[0].inputs:
                raise UserError("unknown input weights")
        if has("ignores_settings"):
            loss = LossSpec(loss.name)
            data = [Datum(each.tokens, without(each.inputs, "reference_logprobs")) for each in data]
        if has("averages"):
            data = [
                Datum(each.tokens, {**each.inputs, "weights": each.inputs["weights"] / len(data)})
                for each in data
            ]
        if backward:
            with (folder / "passes").open("a") as file:
                print(loss.name, file=file)
        return original(engine, model_id, data, loss, backward=backward)

    @replaces(Engine)
    def create_model(original, engine, model_id, spec, to_learn=None):
        plain = dataclasses.replace(spec, rank=spec.rank or 8, value_head=False)
        return original(engine, model_id, plain if has("adapters_only") else spec, to_learn)

    @replaces(Engine)
    def sample(original, engine, policy, request, watch):
        whole = dataclasses.replace(
            request, scoring=dataclasses.replace(request.scoring, last_n=None)
        )
        return original(engine, policy, whole if has("ignores_last_n") else request, watch)

    @replaces(SessionRegistry)
    def publish(original, sessions, model_id, number, *, in_flight):
        if in_flight and has("refuses_kind"):
            raise UserError("unknown field kind")
        return original(sessions, model_id, number, in_flight=in_flight and not has("ignores_kind"))

    @replaces(SessionManager)
    def open_sampler(original, sessions, session_id, number, base_model, path):
        if path and path.kind != "sampler_weights" and has("sampler_weights_only"):
            raise UserError("model_path must name sampler weights")
        return original(sessions, session_id, number, base_model, path)

    class ClientConfig(UserDict):
        def __iter__(self):
            hidden = [LORA_OPTIONS_FLAG] if has("no_lora_options") else []
            return iter(without(self.data, *hidden))

    session_routes._CLIENT_CONFIG = ClientConfig(session_routes._CLIENT_CONFIG)

    @replaces(FutureRegistry)
    def poll(original, futures, request_id, timeout):
        if has("loses_requests"):
            raise NotFoundError("the request is not known")
        return original(futures, request_id, timeout)

    @replaces(training)
    def encode_optim_step(original, result):
        if has("no_norm"):
            return {"metrics": {}}
        if has("other_norm"):
            return {"metrics": {"skyrl.ai/grad_norm": result.grad_norm}}
        return original(result)

    @replaces(training)
    def encode_forward_backward(original, result):
        reply = training.pb.ForwardBackwardOutput.FromString(original(result))
        if has("no_loss"):
            reply.metrics.clear()
        if has("loss_by_token"):
            fields = reply.loss_fn_outputs[0].fields
            count = sum(map(len, result.logprobs))
            fields["elementwise_loss"].CopyFrom(fields["logprobs"])
            fields["elementwise_loss"].data = (
                struct.pack("<f", result.metrics["loss:sum"] / count) * count
            )
        return reply.SerializeToString()
