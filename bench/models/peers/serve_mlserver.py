"""What `mlserver start` builds, with the model in the server's own process, and no metrics or access log."""

import functions
import numpy as np
import uvloop
from common import arguments, read, write
from fastapi import Request, Response
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.handlers import custom_handler
from mlserver.types import InferenceResponse


class Model(MLModel):
    async def load(self):
        self.function = functions.load(arguments.model)
        return True

    async def predict(self, payload):
        tensor = payload.inputs[0]
        if arguments.model == "pipeline":  # The tensors are in the order of the model's columns.
            rows = np.array([column.data.root for column in payload.inputs], object).T
        elif arguments.model == "image":  # As BYTES, since it would make a Python float of each raw FP32 value.
            rows = read(tensor.data[0])
        else:
            rows = tensor.data.root if arguments.model == "embed" else NumpyCodec.decode_input(tensor)
        output = NumpyCodec.encode_output("output", np.asarray(self.function(rows)))
        return InferenceResponse(model_name=self.name, outputs=[output])

    @custom_handler(rest_path="/inference")
    async def raw(self, request: Request):
        """Its own HTTP route takes no binary tensors."""
        return Response(write(self.function(read(await request.body()))[0]))


async def main():
    settings = Settings(
        host="127.0.0.1",  # Of gRPC too. By default, both listen on every interface.
        http_port=arguments.http_port,
        grpc_port=arguments.grpc_port,
        metrics_endpoint=None,
        parallel_workers=0,
        debug=False,
        gzip_enabled=False,
    )
    model = ModelSettings(
        name=arguments.model,
        implementation=Model,
        max_batch_size=arguments.batch_size,
        max_batch_time=arguments.wait_ms / 1000,
    )
    await MLServer(settings).start([model])


if __name__ == "__main__":
    uvloop.run(main())
