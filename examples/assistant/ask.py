"""Answer a question from a few documents: embed them, rerank the nearest, and give the best one to a chat model.

pip install ".[hf]" openai
inferry serve examples/assistant/models
python examples/assistant/ask.py "When does the library close on Saturdays?"
"""

import os
import sys

import numpy as np
import openai

DOCUMENTS = [
    "The library opens at 9 on weekdays and closes at 8 in the evening.",
    "On Saturdays the library closes at 2 in the afternoon.",
    "A book may be borrowed for three weeks, and renewed twice.",
    "The swimming pool is closed on Mondays for cleaning.",
    "Parking behind the town hall is free after 6 in the evening.",
]
CANDIDATES = 3


def main(question):
    client = openai.OpenAI(
        base_url=os.environ.get("INFERRY_URL", "http://localhost:8000") + "/v1",
        api_key=os.environ.get("INFERRY_API_KEY", "none"),  # The client needs a key even if the server does not.
    )

    embedded = client.embeddings.create(model="embed", input=[question, *DOCUMENTS])
    query, *vectors = np.array([each.embedding for each in embedded.data])
    nearest = [DOCUMENTS[index] for index in np.argsort(-np.dot(vectors, query))[:CANDIDATES]]

    # OpenAI's API has no reranking, so the client has no method for this route.
    body = {"model": "rerank", "query": question, "documents": nearest, "top_n": 1}
    [best] = client.post("/rerank", body=body, cast_to=object)["results"]
    source = nearest[best["index"]]
    print(f"Source: {source}")

    messages = [{"role": "user", "content": f"{source}\n\nAnswer in one sentence. {question}"}]
    for chunk in client.chat.completions.create(model="chat", messages=messages, max_tokens=40, stream=True):
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or "When does the library close on Saturdays?")
