"""The model called inline. The body is read by hand, which is faster than through pydantic."""

import functions
import uvicorn
from common import arguments, read, write
from fastapi import FastAPI, Request, Response

app = FastAPI(openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})
predict = functions.load(arguments.model)


@app.post("/inference")
async def inference(request: Request):
    return Response(write(predict(read(await request.body()))[0]))


uvicorn.run(
    app,
    host="127.0.0.1",
    port=arguments.http_port,
    loop="uvloop",
    http="httptools",
    access_log=False,
    proxy_headers=False,
    server_header=False,
    date_header=False,
)
