"""What each path answers. docs/http.md is the reference."""

import asyncio
import json
import math
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from aiohttp import web
from google.protobuf.message import Message

from farcall_server.http.bodies import read_body, write_body
from farcall_server.http.generate import read_flat
from farcall_server.http.infer import add_id, find_plan, read_infer
from farcall_server.http.json_values import parse_object
from farcall_server.http.origins import Origins
from farcall_server.http.refusals import Refusal
from farcall_server.kserve.descriptions import Descriptions, model_name
from farcall_server.kserve.inference import Answer, Caller, Inference
from farcall_server.kserve.questions import Question
from farcall_server.rpc.security import bears_token
from farcall_server.workers.effort import ON_THE_LOOP, Effort
from farcall_session.frames import READ_SIZE
from farcall_vm.errors import InvalidArgument, Timeout

T = TypeVar("T")

_JSON_SIZE = "Inference-Header-Content-Length"
_VERSION = "Farcall-Model-Version"
_PATH = re.compile(
    r"/v2(?:/(?P<server>health/live|health/ready|models/stats|repository/index)"
    r"|/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?"
    r"(?:/(?P<action>ready|config|stats|infer|generate|generate_stream))?)?/?"
)
_CALLS = ("infer", "generate", "generate_stream")


class Routes:
    """The handler of every HTTP request."""

    def __init__(self, inference: Inference) -> None:
        self._inference = inference
        self._about = Descriptions(inference)
        self._state = inference.models.state
        self._settings = settings = self._state.settings
        self._origins = Origins(settings)
        self._tokens = [each for each in (settings.token, settings.publish_token) if each]

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        headers: dict[str, str] = {}  # of whatever the response turns out to be
        try:
            return await self._route(request, headers)
        except ConnectionError:
            raise
        except Exception as error:
            return refused(Refusal.of(error), headers)

    async def _route(self, request: web.BaseRequest, headers: dict[str, str]) -> web.StreamResponse:
        if (origin := self._origins.check(request.headers)) is not None:
            headers["Access-Control-Allow-Origin"], headers["Vary"] = origin, "Origin"
            headers["Access-Control-Expose-Headers"] = f"{_JSON_SIZE}, {_VERSION}"
            if request.method == "OPTIONS":  # A browser asks first, and without the token.
                return _preflight(request, headers)
        path = _PATH.fullmatch(request.path)
        what = path and (path["server"] or path["action"] or "")
        if not (what and what.startswith("health/")):
            self._check_token(request)
        if path is None or what is None:
            raise Refusal(404, f"there is no path {request.path!r:.200}; try /v2/models/NAME")
        allowed = ("POST",) if what in (*_CALLS, "repository/index") else ("GET", "HEAD")
        if request.method not in allowed:
            raise Refusal(405, f"this path takes {allowed[0]}", Allow=", ".join(allowed))
        name, version = path["name"] or "", path["version"] or ""
        if what in _CALLS:
            return await self._call(request, what, name, version, headers)
        answer = await self._describe(request, what, name, version)
        fields = _as_json(answer) if isinstance(answer, Message) else answer
        if isinstance(fields, dict) and fields.get("ready") is False:
            # The protocol's word for false is a status of 4xx.
            return _json(400, json.dumps({**fields, "error": "not ready"}).encode(), headers)
        return _json(200, json.dumps(fields).encode(), headers)

    def _check_token(self, request: web.BaseRequest) -> None:
        if self._settings.token:
            metadata = [("authorization", request.headers.get("Authorization", ""))]
            if not any(bears_token(metadata, token) for token in self._tokens):
                message = "the server's token is missing or wrong"
                raise Refusal(401, message, WWW_Authenticate="Bearer")

    async def _describe(self, request: web.BaseRequest, what: str, name: str, version: str) -> Any:
        about = self._about
        match what:
            case "health/live":
                return {"live": True}
            case "health/ready":
                return {"ready": about.is_server_ready()}
            case "ready":
                self._inference.models.find(model_name(name, version))
                return {"name": name, "ready": about.is_ready(name, version)}
            case "config":
                return await about.config(name, version)
            case "stats" | "models/stats":
                return about.statistics(name, version)
            case "repository/index":
                options = parse_object(await read_body(request, self._state, ON_THE_LOOP), Effort())
                return list(map(_as_json, about.index(options.get("ready") is True).models))
        return await about.metadata(name, version) if name else about.server()

    async def _call(
        self, request: web.BaseRequest, what: str, name: str, version: str, headers: dict[str, str]
    ) -> web.StreamResponse:
        inference, model = self._inference, model_name(name, version)
        caller = Caller(request.remote, _deadline(request))
        # A body is not read in vain, nor held while the model loads.
        await _in_time(inference.interface(model), caller)
        body = await read_body(request, self._state)
        codec: Callable[..., Question] = read_infer if what == "infer" else read_flat
        option = _json_size(request, len(body)) if what == "infer" else what == "generate_stream"
        interface = await inference.interface(model)
        if what == "infer" and option:
            found = find_plan(inference.plans, name, version, interface, body, option)
            if found is not None:
                answer = await inference.repeat(*found, add_id, caller)
                return await self._respond(request, answer, headers)
        while True:
            converting = inference.convert(codec, len(body), name, interface, body, option)
            question = await _in_time(converting, caller)
            # The model may be replaced while a converter works.
            if interface is (interface := await inference.interface(model)):
                break
        del body
        question.take_version(version)
        if what == "generate_stream":
            return await self._stream(request, question, caller, interface.yields, headers)
        return await self._respond(request, await inference.answer(question, caller), headers)

    async def _respond(
        self, request: web.BaseRequest, answer: Answer, headers: dict[str, str]
    ) -> web.StreamResponse:
        headers[_VERSION], headers["Content-Type"] = str(answer.version), "application/json"
        if answer.head_size is not None:
            headers[_JSON_SIZE] = str(answer.head_size)
            headers["Content-Type"] = "application/octet-stream"
        if len(answer.data) <= READ_SIZE:
            return web.Response(body=answer.data, headers=headers)
        with self._inference.holding(len(answer.data)):
            response = web.StreamResponse(headers=headers)
            response.content_length = len(answer.data)
            await response.prepare(request)
            await write_body(request, response, answer.data, self._settings)
        return response

    async def _stream(
        self,
        request: web.BaseRequest,
        question: Question,
        caller: Caller,
        yields: bool,
        headers: dict[str, str],
    ) -> web.StreamResponse:
        """The status waits for the first value, so that a bad request gets its own."""
        response = web.StreamResponse(headers=headers)
        response.content_type = "text/event-stream"
        # The second keeps nginx from holding events back.
        response.headers.update({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

        async def send(answer: Answer) -> None:
            if not response.prepared:
                response.headers[_VERSION] = str(answer.version)
                await response.prepare(request)
            await write_body(request, response, answer.data, self._settings)

        try:
            if yields:
                await self._inference.stream(question, caller, send)
            else:
                answer = await self._inference.answer(question, caller)
                with self._inference.holding(len(answer.data)):
                    await send(answer)
        except Exception as error:
            if isinstance(error, ConnectionError) or not response.prepared:
                raise
            event = b"event: error\ndata: %b\n\n" % Refusal.of(error).body
            await write_body(request, response, event, self._settings)
        return response


def refused(refusal: Refusal, headers: dict[str, str]) -> web.Response:
    headers = {k: v for k, v in headers.items() if k != _JSON_SIZE} | refusal.headers
    response = _json(refusal.status, refusal.body, headers)
    if "Connection" in headers:
        response.force_close()
    return response


def _json(status: int, body: bytes, headers: dict[str, str]) -> web.Response:
    headers["Content-Type"] = "application/json"
    return web.Response(status=status, body=body, headers=headers)


def _preflight(request: web.BaseRequest, headers: dict[str, str]) -> web.Response:
    headers["Access-Control-Allow-Methods"] = "GET, POST"
    headers["Access-Control-Allow-Headers"] = request.headers.get(
        "Access-Control-Request-Headers", ""
    )
    headers["Access-Control-Max-Age"] = "600"
    return web.Response(status=204, headers=headers)


def _deadline(request: web.BaseRequest) -> float | None:
    if not request.query_string or (text := request.query.get("timeout")) is None:
        return None
    try:
        if 0 <= (seconds := float(text)) < math.inf:
            return time.monotonic() + seconds
    except ValueError:
        pass
    raise InvalidArgument(f"timeout is 0 or more seconds, not {text!r:.80}")


async def _in_time(work: Awaitable[T], caller: Caller) -> T:
    """For the waits that come before the call, whose own clock does not run yet."""
    if caller.deadline is None:
        return await work
    try:
        async with asyncio.timeout(caller.deadline - time.monotonic()):
            return await work
    except TimeoutError:
        raise Timeout("the timeout passed while the model loaded or the body was parsed") from None


def _json_size(request: web.BaseRequest, body_size: int) -> int | None:
    if (text := request.headers.get(_JSON_SIZE)) is None:
        return None
    if not (re.fullmatch(r"[0-9]{1,18}", text) and int(text) <= body_size):
        raise InvalidArgument(f"{_JSON_SIZE} is {text!r:.80}, and the body has {body_size} bytes")
    return int(text)


def _as_json(message: Message) -> dict[str, Any]:
    """As Triton writes it. Protobuf's own JSON would put 64-bit numbers in quotes."""
    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type is not None and field.is_repeated:
            fields[field.name] = list(map(_as_json, value))
        elif field.message_type is not None:
            if message.HasField(field.name):
                fields[field.name] = _as_json(value)
        elif field.enum_type is not None:
            fields[field.name] = field.enum_type.values_by_number[value].name
        else:
            fields[field.name] = list(value) if field.is_repeated else value
    return fields
