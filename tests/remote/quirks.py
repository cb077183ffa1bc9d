"""Our server with features taken away, to stand for someone else's.

A file says which, so one process plays all.
"""

import dataclasses
import struct

# Only the losses and inputs that Tinker documents, and no word of what else was asked for.
HOSTED = (
    "tinker_losses",
    "adapters_only",
    "no_norm",
    "ignores_kind",
    "ignores_last_n",
    "sampler_weights_only",
)


def set_quirks(folder, *quirks):
    (folder / "quirks").write_text(" ".join(quirks))
    (folder / "passes").write_text("")


def passes(folder):
    """The loss of each backward pass since the quirks were set."""
    return (folder / "passes").read_text().split()


def take_features_away(folder):
    from tinsmith.core.errors import UserError, reject_unknown
    from tinsmith.core.training import Datum, LossSpec
    from tinsmith.engine.engine import Engine
    from tinsmith.engine.session_manager import SessionManager
    from tinsmith.engine.sessions import SessionRegistry
    from tinsmith.server.codecs import training

    def has(quirk):
        return quirk in (folder / "quirks").read_text().split()

    def replaces(owner):
        def decorate(new):
            old = getattr(owner, new.__name__)
            setattr(owner, new.__name__, lambda *args, **kwargs: new(old, *args, **kwargs))

        return decorate

    def without(mapping, *names):
        return {name: value for name, value in mapping.items() if name not in names}

    @replaces(Engine)
    def forward_backward(old, engine, model_id, data, loss, *, backward):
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
        return old(engine, model_id, data, loss, backward=backward)

    @replaces(Engine)
    def create_model(old, engine, model_id, spec, to_learn=None):
        plain = dataclasses.replace(spec, rank=spec.rank or 8, value_head=False)
        return old(engine, model_id, plain if has("adapters_only") else spec, to_learn)

    @replaces(Engine)
    def sample(old, engine, policy, request, watch):
        whole = dataclasses.replace(
            request, scoring=dataclasses.replace(request.scoring, last_n=None)
        )
        return old(engine, policy, whole if has("ignores_last_n") else request, watch)

    @replaces(SessionRegistry)
    def publish(old, sessions, model_id, number, *, in_flight):
        if in_flight and has("refuses_kind"):
            raise UserError("unknown field kind")
        return old(sessions, model_id, number, in_flight=in_flight and not has("ignores_kind"))

    @replaces(SessionManager)
    def open_sampler(old, sessions, session_id, number, base_model, path):
        if path and path.kind != "sampler_weights" and has("sampler_weights_only"):
            raise UserError("model_path must name sampler weights")
        return old(sessions, session_id, number, base_model, path)

    @replaces(training)
    def encode_optim_step(old, result):
        metrics = (
            {}
            if has("no_norm")
            else {"skyrl.ai/grad_norm": result.grad_norm}
            if has("other_norm")
            else None
        )
        return old(result) if metrics is None else {"metrics": metrics}

    @replaces(training)
    def encode_forward_backward(old, result):
        reply = training.pb.ForwardBackwardOutput.FromString(old(result))
        if has("no_loss"):
            reply.metrics.clear()
        if has("loss_by_token"):
            fields, count = reply.loss_fn_outputs[0].fields, sum(map(len, result.logprobs))
            fields["elementwise_loss"].CopyFrom(fields["logprobs"])
            fields["elementwise_loss"].data = (
                struct.pack("<f", result.metrics["loss:sum"] / count) * count
            )
        return reply.SerializeToString()
