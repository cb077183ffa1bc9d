"""The routes of a training client. Bad input is a failed future, because the SDK has already spent its number."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Request

from tinsmith.core.commands import Command, Effect, Ticket
from tinsmith.core.errors import UserError
from tinsmith.engine.ids import model_id_of, session_of
from tinsmith.engine.sessions import Sessions
from tinsmith.server import commands, schemas
from tinsmith.server.descriptions import describe_rank
from tinsmith.server.futures import Futures
from tinsmith.server.identity import accepts
from tinsmith.server.training_codec import parse_pass


def training_routes(sessions: Sessions, futures: Futures) -> APIRouter:
    router = APIRouter()

    async def accept(command: Command) -> Any:
        """Answers only when the command is in the journal, even if it is a repeat."""
        if futures.is_new(command.ticket):
            futures.add(
                command.ticket, sessions.journal.accept(command), "save" if command.effect == "save" else "update"
            )
        await sessions.journal.stored(command.model_id)
        return {"request_id": command.ticket.request_id}

    async def accept_json(body: schemas.NewModel | schemas.OnModel, kind: str, effect: Effect) -> Any:
        if isinstance(body, schemas.NewModel):
            model_id = model_id_of(body.session_id, body.model_seq_id)
            ticket = Ticket(f"{body.session_id}:create", body.model_seq_id)
        else:
            model_id, ticket = body.model_id, Ticket(body.model_id, body.seq_id)
        return await accept(Command(ticket, model_id, kind, effect, commands.as_body(body)))

    @router.post("/create_model")
    async def create_model(body: schemas.CreateModel) -> Any:
        return await accept_json(body, "create_model", "create")

    @router.post("/get_info")
    async def get_info(body: schemas.OnModel) -> Any:
        await sessions.journal.replayed(session_of(body.model_id))
        engine = sessions.engine_of(body.model_id)
        info, spec = engine.info, engine.spec(body.model_id)
        return {
            "model_id": body.model_id,
            "model_name": info.name,
            "model_data": {"arch": info.architecture, "model_name": info.name, "tokenizer_id": info.name},
            **describe_rank(spec),
        }

    @router.post("/forward_backward")
    async def forward_backward(request: Request) -> Any:
        body = parse_pass(content := await request.body())
        ticket = Ticket(body.model_id, body.seq_id or None)
        effect: Effect = "read" if body.forward_only else "gradient"
        return await accept(Command(ticket, body.model_id, "forward_backward", effect, content))

    @router.post("/optim_step")
    async def optim_step(body: schemas.OptimStep) -> Any:
        return await accept_json(body, "optim_step", "update")

    @router.post("/save_weights")
    async def save_weights(body: schemas.SaveWeights) -> Any:
        return await accept_json(body, "save_weights", "save")

    @router.post("/save_weights_external")
    async def save_weights_external(body: schemas.SaveWeightsExternal) -> Any:
        return await accept_json(body, "save_weights_external", "save")

    @router.post("/save_weights_for_sampler")
    async def save_weights_for_sampler(body: schemas.SaveWeightsForSampler) -> Any:
        publishes = body.path is None and body.sampling_session_seq_id is not None
        return await accept_json(body, "save_weights_for_sampler", "update" if publishes else "save")

    @router.post("/load_weights")
    async def load_weights(body: Annotated[schemas.LoadWeights, Body()]) -> Any:
        if body.weights_access_token is not None and not accepts(body.weights_access_token):
            raise UserError("weights_access_token is not a key of this server")
        return await accept_json(body, "load_weights", "load")

    return router
