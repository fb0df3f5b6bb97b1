"""Turns a request of the Jobs API into a call of the manager, whichever way it has come."""

from __future__ import annotations

import sqlite3
import traceback
from urllib.parse import parse_qsl, unquote

import msgspec

from localray.core import shortages
from localray.core.version import __version__
from localray.job_submission.channels import RequestError, check_size
from localray.job_submission.requests import Submission
from localray.jobs.manager import Manager
from localray.jobs.packages import Packages
from localray.protocol.messages import JobAnswer, JobCall

# Ray's client refuses a server whose `ray_version` is old, so this names the Ray that we match.
_VERSIONS = {"version": "4", "ray_version": "2.61.0", "ray_commit": "", "localray": __version__}
_LONGEST_WAIT = 30.0


class Routes:
    def __init__(self, manager: Manager, packages: Packages, session_name: str) -> None:
        self._manager = manager
        self._packages = packages
        self._session_name = session_name

    def answer(self, call: JobCall) -> JobAnswer:
        try:
            return JobAnswer(200, msgspec.json.encode(self._route(call)))
        except RequestError as error:
            return refusal(error.status, error.reason)
        except (TypeError, ValueError, OverflowError, msgspec.DecodeError) as error:
            return refusal(400, str(error))
        except sqlite3.Error as error:
            return refusal(507, f"The head cannot use its history of jobs: {error}.")
        except OSError as error:
            return refusal(507, f"The head cannot do that now. {shortages.explain(error)}.")
        except Exception as error:
            traceback.print_exc()
            return refusal(500, f"The job server has failed with {error!r}.")

    def _route(self, call: JobCall) -> object:
        check_size(len(call.body))
        path, _, query = call.path.partition("?")
        manager, given = self._manager, dict(parse_qsl(query))
        match [call.method, *map(unquote, path.removeprefix("/api/").rstrip("/").split("/"))]:
            case ["GET", "version"]:
                return _VERSIONS | {"session_name": self._session_name}
            case ["GET", "jobs"]:
                return manager.describe_all(only_own="own" in given)
            case ["POST", "jobs"]:
                id = manager.submit(msgspec.json.decode(call.body, type=Submission))
                return {"job_id": id, "submission_id": id}
            case ["GET", "jobs", id]:
                return manager.describe(id)
            case ["DELETE", "jobs", id]:
                manager.delete(id)
                return {"deleted": True}
            case ["POST", "jobs", id, "stop"]:
                return {"stopped": manager.stop(id)}
            case ["GET", "jobs", id, "output"]:
                wait = min(_LONGEST_WAIT, float(given.get("wait", 0)))
                return manager.read_log(id, max(0, int(given.get("offset", 0))), wait)
            case ["GET", "packages", scheme, name]:
                if not self._packages.has(f"{scheme}://{name}"):
                    raise RequestError(404, f"Package {scheme}://{name} does not exist.")
                return {}
            case ["PUT", "packages", scheme, name] if given.keys() >= {"upload", "offset", "size"}:
                offset, size = int(given["offset"]), int(given["size"])
                self._packages.write(f"{scheme}://{name}", given["upload"], offset, size, call.body)
                return {}
        raise RequestError(404, f"The Jobs API has no {call.method} {path:.200}.")


def refusal(status: int, reason: str) -> JobAnswer:
    return JobAnswer(status, reason.encode(errors="replace"))
