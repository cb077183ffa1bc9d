"""The SDK's private names that we use still do what we rely on."""

import pytest
import tinker

from tests.remote import quirks
from tests.remote.service_calls import SPEC, run_on_server
from tinsmith.core.errors import UserError
from tinsmith.core.training import AdamParams
from tinsmith.remote import internals


def test_starting_a_session_opens_it_at_once_and_gives_a_working_rest_client(server):
    with tinker.ServiceClient(base_url=server.url, api_key="tml-test") as client:
        rest = internals.start_session(client)
        sessions = rest.list_sessions(limit=1000).result().sessions
        assert any(session_id in client.get_console_url() for session_id in sessions)


def test_a_request_that_the_server_has_lost_is_a_users_error(server):
    async def work(service):
        training_client = await service.create_training_client(SPEC)
        quirks.set_quirks(server.folder, "loses_requests")
        await training_client.optim_step(AdamParams())

    with pytest.raises(UserError, match="has lost a request"):
        run_on_server(server, work)
