"""A `Service` in this process, on a tiny random model with a tokenizer."""

import contextlib

from tinsmith.core.options import ModelOptions
from tinsmith.engine.local_service import LocalService
from tinsmith.launch.engines import open_engine


@contextlib.contextmanager
def local_service(model_folder, *, chat_template=None, **backend_config):
    """Give it the `model_folder` fixture.

    It may outlive an event loop, but a training client is used within one.
    """
    options = ModelOptions(
        str(model_folder), "cpu", backend_config=backend_config, chat_template=chat_template
    )
    with open_engine(options) as (engine, _):
        yield LocalService(engine)
