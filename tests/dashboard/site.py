"""Asks the dashboard's server as its page does."""

import http.client
import json
import re
import socket
import time
from urllib.parse import urlencode, urlsplit

from tests.support import PATIENCE, wait_until

_VIEW_OF = {"events": "events", "holders": "store", "jobs": "jobs", "objects": "store"}


class Site:
    def __init__(self, text):
        self.url = urlsplit("http://" + re.search(r"127\.0\.0\.1:\d+/\w+/", text)[0])

    def request(self, path, method="GET", **headers):
        connection = http.client.HTTPConnection(self.url.netloc, timeout=PATIENCE)
        try:
            connection.request(method, path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def view(self, name, **parameters):
        status, body = self.request(f"{self.url.path}{name}?{urlencode(parameters)}")
        assert status == 200, body
        return json.loads(body)

    def table(self, name, **parameters):
        """The rows of any section."""
        tables = self.view(
            _VIEW_OF.get(name, "work" if name.islower() else "published"), **parameters
        )
        return list(tables.get("tables", tables).get(name, {"rows": {}})["rows"].values())

    def rows(self, table, count, that=bool, **parameters):
        """Wait until there are so many, and `that` holds for each."""

        def look():
            rows = self.table(table, **parameters)
            return len(rows) == count and all(map(that, rows)) and rows

        return self.wait(look, f"{table} has {count} such rows")

    def wait(self, condition, what):
        """The server's answers last half a second, so asking more often would only cost CPU."""
        return wait_until(lambda: condition() or time.sleep(0.1), what)

    def lines_of(self, link, **parameters):
        """Output may arrive later than the result of its call."""

        def look():
            answer = self.view("logs", log=link["log"], task=link["task"], **parameters)
            return answer["text"] and answer

        return self.wait(look, f"{link} leads to some lines")

    def is_gone(self):
        with socket.socket() as probe:
            return probe.connect_ex((self.url.hostname, self.url.port)) != 0
