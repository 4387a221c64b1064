"""What one caller has stored: filling in what a request refers to, and keeping its response."""

from starlette.requests import Request

from treadle.errors import RequestError
from treadle.frontend.api_request import MAX_ITEMS, Items
from treadle.frontend.fields import field_error, read, shown
from treadle.frontend.openai_reply import Json
from treadle.limits import MAX_BODY_BYTES
from treadle.server.http import encode_json
from treadle.server.json_body import parse_object
from treadle.server.openai import responses_items as api
from treadle.server.openai.responses_request import ResponsesRequest
from treadle.server.openai.responses_store import Kind, ResponseStore

_ADVICE = (
    "is not stored: only recent responses are, until the server stops. "
    "With `store: false` a client sends the whole conversation itself"
)


class StoredResponses:
    """Its methods block. A caller is known by the keys that it presents, checked or not."""

    def __init__(self, request: Request) -> None:
        self.store: ResponseStore = request.app.state.response_store
        token = request.headers.get("authorization", "").strip().split(" ", 1)[-1].strip()
        self._owner = "\n".join(sorted({token, request.headers.get("x-api-key", "")} - {""}))
        self._filled_bytes = 0

    def conversation(self, body: ResponsesRequest) -> list[api.InputItem]:
        """The items of the previous response's conversation, and then those of the input."""
        items: list[api.InputItem] = []
        if previous := body.previous_response_id:
            earlier = self._load("history", previous, "previous_response_id")["input"]
            items += read(Items[api.InputItem], earlier, "previous_response_id")
        for item in _input_items(body):
            if _is_reference(item):
                stored = self._load("item", item.id, item.path_of("id"))
                item = read(api.InputItem, stored, item.json_path)
            items.append(item)
        if len(items) > MAX_ITEMS:
            raise _too_long(f"{MAX_ITEMS} items")
        return items

    def keep(self, response: Json, items: list[api.InputItem]) -> bool:
        """Whether it could be stored. `items` is the conversation that it answers."""
        output = [_without_logprobs(item) for item in response["output"]]
        if output and output[0]["type"] == "compaction":
            items = list(filter(_outlasts_compaction, items))
        history = [*(item.raw for item in items), *output]
        entries: dict[tuple[Kind, str], bytes] = {
            ("response", response["id"]): encode_json(response),
            ("history", response["id"]): encode_json({"input": history}),
        }
        entries |= {("item", item["id"]): encode_json(item) for item in output}
        return self.store.put(self._owner, response["id"], entries)

    def get(self, response_id: str) -> bytes:
        if data := self.store.get(self._owner, "response", response_id):
            return data
        raise _not_found(response_id)

    def delete(self, response_id: str) -> None:
        if not self.store.delete(self._owner, response_id):
            raise _not_found(response_id)

    def _load(self, kind: Kind, name: str, field: str) -> Json:
        data = self.store.get(self._owner, kind, name)
        if data is None:
            code = "previous_response_not_found" if kind == "history" else "item_not_found"
            raise field_error(field, f"{shown(name)} {_ADVICE}", code)
        self._filled_bytes += len(data)  # any number of references can point at one long item
        if self._filled_bytes > MAX_BODY_BYTES:
            raise _too_long(f"{MAX_BODY_BYTES} bytes")
        return parse_object(data)


def refers_to_store(body: ResponsesRequest) -> bool:
    return bool(body.previous_response_id) or any(map(_is_reference, _input_items(body)))


def _input_items(body: ResponsesRequest) -> list[api.InputItem]:
    if isinstance(body.input, str):
        return [read(api.MessageItem, {"role": "user", "content": body.input}, "input")]
    return body.input


def _is_reference(item: api.InputItem) -> bool:
    is_bare = isinstance(item, api.MessageItem) and not item.role
    return is_bare or isinstance(item, api.ItemReference)


def _outlasts_compaction(item: api.InputItem) -> bool:
    if isinstance(item, api.MessageItem):
        return item.role in ("system", "developer")
    return isinstance(item, api.AdditionalTools | api.ConfigurationUpdate)


def _without_logprobs(item: Json) -> Json:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}


def _too_long(limit: str) -> RequestError:
    problem = f"is too long: with what it refers to, it has more than {limit}"
    return field_error("input", problem, "context_length_exceeded")


def _not_found(response_id: str) -> RequestError:
    return RequestError(f"the response {shown(response_id)} is not stored", status=404)
