"""Asks XLA how much memory a compiled function needs. Nothing runs."""

from typing import Any

from ...compat import tf_compat


def count_bytes(function: Any, *arguments: object) -> int:
  """Returns the bytes of the arguments, the results and the temporaries.

  Args:
    function: A `tf.function` with `jit_compile=True`.
    *arguments: Its arguments.
  """
  compile_to = function.experimental_get_compiler_ir(*arguments)
  proto = tf_compat.import_hlo_protos().HloProto.FromString(
    compile_to(stage="optimized_hlo_proto_serialized")
  )
  buffers = proto.buffer_assignment.buffer_allocations
  return sum(x.size for x in buffers if not x.is_thread_local)
