"""A 4-bit server through the SDK, and what it keeps when it is restarted with other flags."""

import numpy as np
import pytest
import tinker

from tests import reference
from tests.backends.torch.quantization.helpers import load_with_bitsandbytes
from tests.engine.journal.raw_client import RawClient
from tests.engine.journal.restarting import RestartableServer
from tests.server import sdk

NF4 = ("--quantization", "nf4")


def test_a_server_never_mixes_up_quantizations_unasked(model_folder, tmp_path):
    tokens = sdk.EXAMPLE_TOKENS
    with RestartableServer(model_folder, tmp_path, *NF4) as server:
        service = server.connect()
        sampler = service.create_sampling_client(base_model=server.model).result()
        logprobs = sampler.compute_logprobs(tinker.ModelInput.from_ints(tokens)).result()
        plain = load_with_bitsandbytes(model_folder)
        expected = reference.continuation_logprobs(plain, tokens[:1], tokens[1:])
        np.testing.assert_allclose(logprobs[1:], expected, rtol=0, atol=1e-4)
        with pytest.raises(Exception, match="held in 4 bits, which full fine-tuning cannot use"):
            service.create_lora_training_client(server.model, rank=0).result()

        snapshotted = RawClient(server)
        snapshotted.call("forward_backward")
        snapshotted.step()
        path = snapshotted.call("save_weights", path="kept").json()["path"]
        before = snapshotted.scores(snapshotted.publish())
        server.stop()
        server.start()
        replayed = RawClient(server)
        replayed.call("forward_backward")

        def load(*, optimizer):
            client = RawClient(server)
            return client.call("load_weights", path=path, optimizer=optimizer).json().get("error")

        server.flags = ()
        server.restart()
        for client in (snapshotted, replayed):
            error = client.call("forward_backward").json()["error"]
            assert "this session began with --quantization nf4" in error
        assert "or to none to accept" in load(optimizer=False)
        with pytest.raises(Exception, match="records quantization nf4"):
            server.connect().create_training_client_from_state(path).result()

        server.flags = ("--quantization", "none")
        server.restart()
        assert load(optimizer=False) is None
        assert "Resume on a server with --quantization nf4" in load(optimizer=True)

        server.flags = NF4
        server.restart()
        assert load(optimizer=True) is None
        assert snapshotted.scores(snapshotted.publish()) == before
        assert replayed.step()
