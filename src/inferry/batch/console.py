"""Scores a file that was dropped on the console, by the same rules as `inferry batch`.

A helper process reads the file, a thread sends its rows to the engine, and a helper process writes the result. So the
front never parses a table, and never imports pyarrow.
"""

import asyncio
import contextlib
import functools
import importlib
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from inferry.batch.scored_file import ParsedFile, Scores
from inferry.core.errors import InvalidInput, Unsupported, show
from inferry.core.signature import Signature
from inferry.engine.backend import EngineBackend
from inferry.engine.engine import Engine
from inferry.net.exchange import JSON, Exchange
from inferry.protocols.console.routes import query_of
from inferry.protocols.plugin import Plugin
from inferry.routing.access import Level
from inferry.routing.routes import Routes
from inferry.wire.json import decode_any

#: A key's further files wait, so that their threads do not starve the event loop.
_FILES_AT_ONCE = 4


class FileScoringPlugin(Plugin):
    """Serves `POST /console/models/NAME/VERSION/score`. The query has the file's format, and the model's `options`."""

    def add_routes(self, routes: Routes) -> None:
        engine = self.server.engine
        turns: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_FILES_AT_ONCE))

        async def score(exchange: Exchange, name: str, version: str) -> None:
            body, query = await routes.read_body(exchange), query_of(exchange)
            if not isinstance(options := decode_any(query.pop("options", "{}").encode()), dict):
                raise InvalidInput(f"options: expected a JSON object, got {show(options)}")
            async with turns[exchange.team.name]:
                signature = (await engine.acquire(name, version)).description.main
                file = await engine.offload.decode(len(body), _in_helper, "read", body, query, signature)
                scores = await _score(engine, name, version, signature, file, options)
                report = await engine.offload.encode(len(body), _in_helper, "report", file, scores, signature)
            exchange.respond(200, JSON, [report])

        routes.add("POST", "/console/models/{name}/{version}/score", score, Level.TEAM)


def _in_helper(function: str, *arguments: Any) -> Any:
    try:
        module = importlib.import_module("inferry.batch.console_tables")
    except ModuleNotFoundError:
        raise Unsupported("scoring a file needs pyarrow; run: pip install 'inferry[batch]'") from None
    return getattr(module, function)(*arguments)


async def _score(
    engine: Engine, name: str, version: str, signature: Signature, file: ParsedFile, options: dict[str, Any]
) -> Scores:
    from inferry.batch.whole_table import table_scorer
    from inferry.client.handle import ModelHandle
    from inferry.embedded import ThreadBackend

    loop, has_left = asyncio.get_running_loop(), threading.Event()
    submit = functools.partial(asyncio.run_coroutine_threadsafe, loop=loop)
    backend = ThreadBackend(EngineBackend(lambda: engine, name, version), submit, loop.call_soon_threadsafe)
    outputs = [each.name for each in signature.outputs if not each.optional or each.name == "predict_proba"]

    def run() -> Scores:
        scores = Scores()
        scorer = table_scorer(ModelHandle(name, backend, None, 0), [] if signature.open_outputs else outputs, options)
        scorer.max_sent_ahead = 0  # The model also has live traffic.
        with contextlib.closing(scorer.run([file.rows])) as results:
            for rows, result in results:
                scores.add(rows, result)
                if has_left.is_set():
                    break
        return scores

    thread = ThreadPoolExecutor(1, "inferry-score")  # The loop's own few threads must stay free for management.
    try:
        return await loop.run_in_executor(thread, run)
    finally:
        has_left.set()
        thread.shutdown(wait=False)
