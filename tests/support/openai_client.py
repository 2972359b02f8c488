"""The unmodified `openai` client, for a server that a test has started."""

import openai


def connect(server, key="none"):
    return openai.OpenAI(base_url=f"http://{server.http}/v1", api_key=key, max_retries=0)
