"""A large body that is rejected is freed at once, since it may hold a block of the shared memory."""

import gc
import weakref
from unittest import mock

import numpy as np
import pytest

from inferry.core.backend import run_sync
from inferry.core.errors import InvalidInput
from inferry.protocols.v2.http import _InferRoute

pytestmark = pytest.mark.in_process


class Engine:
    """Has every model, and decodes in this process. A mock would keep the arguments of its calls."""

    @property
    def offload(self):
        return self

    async def decode_if(self, is_costly, function, *arguments):
        return function(*arguments)

    async def ensure_loaded(self, name):
        pass

    def require_model(self, name, version):
        pass

    def record_rejection(self, name, version, error, context):
        pass


def test_a_rejected_body_is_freed_without_the_garbage_collector(request):
    bodies = [np.zeros(100_000, np.uint8)]
    reference = weakref.ref(bodies[0])

    async def read_body(exchange):
        return bodies.pop().data

    route = _InferRoute(mock.Mock(small_body=lambda _: None, read_body=read_body), Engine())
    gc.disable()
    request.addfinalizer(gc.enable)
    with pytest.raises(InvalidInput, match="not valid JSON"):
        run_sync(route.handle(mock.Mock(headers={}), "m"))
    assert reference() is None
