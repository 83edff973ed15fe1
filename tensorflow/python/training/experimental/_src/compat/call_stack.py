"""Every read of a Python stack frame that the library makes.

TensorFlow sometimes calls the library and does not pass what a safety check
needs: a variable is not told what else a Saver restores, nor an optimizer who
wraps it. The check then looks at the functions that are running.

If TensorFlow renamed one of them, the check would silently never trigger. So
each function is declared here as a `Caller`. A test looks all of them up in
every supported version, and on a newer version a missing one is logged.
"""

import functools
import importlib
import inspect
import itertools
import sys
from types import FrameType, ModuleType
from typing import (
  Any,
  Dict,
  Iterator,
  NamedTuple,
  Optional,
  Sequence,
  Type,
  TypeVar,
)

from . import tf_compat

T = TypeVar("T")


class Caller(NamedTuple):
  """A function of TensorFlow whose local variables the library reads.

  Attributes:
    names: Its qualified names in the supported versions.
    modules: The modules that define it in those versions, newest first.
    variables: The local variables that are read.
    purpose: What the library needs it for, to complete "cannot ...".
    max_depth: How far up the stack it may be from the function that calls
      `find_locals`. 1 is the direct caller, and None is any distance.
  """

  names: Sequence[str]
  modules: Sequence[str]
  variables: Sequence[str]
  purpose: str
  max_depth: Optional[int] = None


_TF = "tensorflow.python."
_SAVER_PURPOSE = (
  "tell that a stock Saver or a warm start takes part of a window"
)

LAYER_ADD_WEIGHT = Caller(
  ["Layer.add_weight"],
  [
    "tf_keras.src.legacy_tf_layers.base",
    _TF + "keras.legacy_tf_layers.base",
    _TF + "layers.base",
  ],
  ["existing_variables", "regularizer"],
  "keep a reused layer from adding its regularizer twice",
)
GRADIENTS = Caller(
  ["_GradientsHelper"],
  [_TF + "ops.gradients_util"],
  ["xs", "ys"],
  "refuse a gradient with respect to a recomputed tensor",
  max_depth=6,
)
SESSION_RUN = Caller(
  ["BaseSession._run"],
  [_TF + "client.session"],
  ["fetches"],
  "refuse a feed of a recomputed tensor in an imported graph",
  max_depth=1,
)
SESSION_FETCHES = Caller(
  ["BaseSession._run"],
  [_TF + "client.session"],
  ["fetches", "self"],
  "refuse a moving average that is fetched beside the train op",
)
SESSION_MAKE_CALLABLE = Caller(
  ["BaseSession.make_callable"],
  [_TF + "client.session"],
  ["fetches"],
  "let `Session.make_callable` take a train op that recomputes",
  max_depth=5,
)
LIST_VARIABLES_BY_NAME = Caller(
  ["op_list_to_dict"],
  [_TF + "training.saving.saveable_object_util"],
  [],
  _SAVER_PURPOSE,
  max_depth=1,
)
WARM_START = Caller(
  ["warm_start"],
  [_TF + "training.warm_starting_util"],
  ["ckpt_to_initialize_from", "var_name_to_prev_var_name"],
  _SAVER_PURPOSE,
)
WARM_START_GROUPING = Caller(
  ["_get_grouped_variables"],
  [_TF + "training.warm_starting_util"],
  ["list_of_vars"],
  _SAVER_PURPOSE,
)
RESTORE_ONE_OBJECT = Caller(
  [
    "CheckpointPosition._single_restore",
    "Trackable._single_restoration_from_checkpoint_position",
  ],
  [_TF + "checkpoint.restore", _TF + "training.tracking.base"],
  ["self"],
  "tell that a tf.train.Checkpoint restores part of a window",
  max_depth=1,
)
CHECKPOINT_SAVE = Caller(
  ["TrackableSaver.save"],
  [_TF + "checkpoint.checkpoint", _TF + "training.tracking.util"],
  ["self"],
  "save a restored window again before the first training step",
)
LIST_SLOTS_TO_SAVE = Caller(
  ["serialize_slot_variables", "_serialize_slot_variables"],
  [_TF + "checkpoint.util", _TF + "training.tracking.graph_view"],
  [],
  "keep a tf.train.Checkpoint from listing a wrapped optimizer's slots twice",
  max_depth=1,
)
ALL_CALLERS = [x for x in list(globals().values()) if isinstance(x, Caller)]


def find_locals(caller: Caller) -> Optional[Dict[str, Any]]:
  """Returns the local variables of `caller`, or None if it is not running."""
  _warn_of_missing_callers()
  names = [name.rpartition(".")[2] for name in caller.names]
  frames = _walk_stack(sys._getframe(2))
  for frame in itertools.islice(frames, caller.max_depth):
    if frame.f_code.co_name in names:
      local_variables = frame.f_locals
      if all(name in local_variables for name in caller.variables):
        return local_variables
  return None


def running_instances(cls: Type[T]) -> Iterator[T]:
  """Yields each instance of `cls` with a running method, innermost first."""
  for frame in _walk_stack(sys._getframe()):
    if frame.f_code.co_varnames[:1] == ("self",):
      instance = frame.f_locals.get("self")
      if isinstance(instance, cls):
        yield instance


def in_estimator() -> bool:
  """Whether a method of an Estimator is running."""
  return any(
    tf_compat.is_instance_by_name(instance, "Estimator")
    for instance in running_instances(object)
  )


def calling_packages() -> Iterator[str]:
  """Yields the top-level package of each running function, innermost first."""
  for frame in _walk_stack(sys._getframe()):
    yield frame.f_globals.get("__name__", "").partition(".")[0]


def is_defined(caller: Caller) -> bool:
  """Whether the installed version has the function, with all its variables."""
  module = next(filter(None, map(_find_module, caller.modules)), None)
  for name in caller.names:
    function: Any = module
    for part in name.split("."):
      function = getattr(function, part, None)
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is not None:
      return {*code.co_varnames, *code.co_cellvars}.issuperset(caller.variables)
  return False


@functools.lru_cache(maxsize=None)
def _warn_of_missing_callers() -> None:
  if tf_compat.tensorflow_version() > tf_compat.NEWEST_TESTED_TENSORFLOW:
    for caller in ALL_CALLERS:
      if not is_defined(caller):
        tf_compat.warn_of_missing_name(
          "TensorFlow", caller.names[0], caller.purpose
        )


def _find_module(name: str) -> Optional[ModuleType]:
  """Imports a module of a package that the program has imported already."""
  if name.partition(".")[0] not in sys.modules:
    return None
  try:
    return importlib.import_module(name)
  except ImportError:
    return None


def _walk_stack(frame: Optional[FrameType]) -> Iterator[FrameType]:
  while frame is not None:
    yield frame
    frame = frame.f_back
