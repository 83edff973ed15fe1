"""Starts Horovod's rendezvous on loopback; `horovodrun` listens everywhere."""

import contextlib
import threading

from horovod.runner import gloo_run
from horovod.runner.common.util import hosts
from horovod.runner.http import http_server


@contextlib.contextmanager
def two_ranks():
  """Yields the environment variables of each rank."""
  slots = hosts.get_host_assignments(hosts.parse_hosts("127.0.0.1:2"), 2)
  server = http_server.RendezvousHTTPServer(
    ("127.0.0.1", 0), http_server.RendezvousHandler, 0
  )
  server.init(slots)
  threading.Thread(target=server.serve_forever, daemon=True).start()
  port = str(server.server_address[1])
  shared = gloo_run.create_run_env_vars("127.0.0.1", ["lo"], port)
  try:
    yield [{**shared, **gloo_run.create_slot_env_vars(slot)} for slot in slots]
  finally:
    server.shutdown()
    server.server_close()
