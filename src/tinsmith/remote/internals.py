"""Every use of a name that the Tinker SDK does not make public. A test checks each of them."""

import tinker
from tinker.lib.retryable_exception import RetryableException

# The SDK raises this when a server no longer knows a request. It is not a `tinker.TinkerError`.
LostRequestError = RetryableException


def start_session(client: tinker.ServiceClient) -> tinker.RestClient:
    """Opens the client's session, and returns a REST client that shares it. This blocks.

    No public call opens a session without creating a model. And a public `tinker.RestClient` has a
    connection of its own, which the SDK keeps for the life of the process.
    """
    return tinker.RestClient(client.holder)
