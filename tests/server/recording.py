"""A real server that names, in a header of each reply, the fields that it read from the body."""

import json

import treadle
from treadle.server import http, http_transport

read = set()  # requests come one at a time


class Recorded(dict):
    def get(self, key, default=None):
        read.add(f"{self.path}.{key}")
        return super().get(key, default)


def recorded(value, path=""):
    if isinstance(value, list):
        return [recorded(item, path) for item in value]
    if isinstance(value, dict):
        value = Recorded({key: recorded(item, f"{path}.{key}") for key, item in value.items()})
        value.path = path
    return value


def reporting(app):
    async def reporting_app(scope, receive, send):
        async def send_with_fields(message):
            if "headers" in message:
                message["headers"].append((b"read", json.dumps(sorted(read)).encode()))
            await send(message)

        read.clear()
        await app(scope, receive, send_with_fields)

    return reporting_app


if __name__ == "__main__":
    parse_object, create_app = http.parse_object, http_transport.create_app
    http.parse_object = lambda body: recorded(parse_object(body))
    http_transport.create_app = lambda service: reporting(create_app(service))
    treadle.launch_server(treadle.ServerArgs.from_argv())
