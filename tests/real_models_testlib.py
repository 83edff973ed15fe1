"""Compares each tool with plain SGD, on architectures that others wrote.

TensorFlow reads its switches for oneDNN and XLA once, so each setting has a
test file of its own, which chooses among the models and the tools.
"""

import re
from unittest import mock

from absl.testing import parameterized
import keras_models_testlib as keras_models
import numpy as np
import session_models_testlib as session_models

from tf_headroom._src.compat import tf_compat
from tf_headroom._src.offloading import stand_in
from tf_headroom._src.recompute import rewire
from tf_headroom._src.testing import splitting_testlib, training_testlib

training_testlib.use_two_cpus()
WINDOW, MICRO, RECOMPUTE = ("window",), ("micro",), ("recompute",)
BOTH = MICRO + RECOMPUTE
OFFLOAD = WINDOW + ("offload",)
EVERY_TOOL = [WINDOW, MICRO, RECOMPUTE, BOTH]
_RATE, _UPDATES = 0.05, 2
# A bias of attention's keys adds one number to all scores that a softmax sees.
_HAS_NO_GRADIENT = re.compile(r"key/bias")
# A batch of another size is rounded otherwise, which takes a ReLU or a max pool
# near its kink to the other side. That changes a gradient by up to 1%, where a
# micro-batch that is weighed wrongly changes it by 10% or more.
_TOLERANCE, _TOLERANCE_WITH_KINKS = 1e-3, 3e-2
_HAS_KINKS = re.compile(r"vgg|net")
_LARGE = (
  keras_models.vgg16,
  keras_models.transformers_gpt2,
  session_models.bert,
)
_COUPLES_EXAMPLES = (
  keras_models.recommenders_retrieval,
  keras_models.simclr,
  keras_models.u_net_with_dice,
)


def _spy_on(module, name):
  return mock.patch.object(module, name, wraps=getattr(module, name))


def each_of(tools_by_model):
  """Runs `test(self, build, tools)` for each model."""
  return parameterized.named_parameters(
    (build.__name__, build, tools) for build, tools in tools_by_model.items()
  )


class TestCase(parameterized.TestCase):
  def assertTrainsAsPlain(self, build, each_tools, *, onednn, xla=False):
    self.assertEqual(tf_compat.onednn_is_on(), onednn)
    in_session = build.__module__ == session_models.__name__
    front_end = session_models if in_session else keras_models
    # The second logical CPU stands for the accelerator.
    device = training_testlib.CPUS[1] if OFFLOAD in each_tools else None
    trainer = front_end.Trainer(build, _RATE, xla, device)
    if build in _LARGE:
      self.assertGreater(sum(x.nbytes for x in trainer.start.values()), 2**25)
    want = trainer.train((), _UPDATES)
    has_kinks = _HAS_KINKS.search(build.__name__)
    tolerance = _TOLERANCE_WITH_KINKS if has_kinks else _TOLERANCE
    for tools in each_tools:
      with self.subTest("_and_".join(tools)):
        with _spy_on(rewire, "rewire") as spy, _spy_on(
          stand_in, "StandIn"
        ) as stand_ins:
          with splitting_testlib.plans() as splits:
            with training_testlib.warnings() as warnings:
              got = trainer.train(tools, _UPDATES)
        self.assertMovedAlike(got, want, trainer.start, tolerance)
        self.assertEmpty([x for x in warnings if not x.startswith("Recomp")])
        plans = [call.args[2] for call in spy.call_args_list]
        self.assertEqual(any(plans), "recompute" in tools)
        self.assertEqual(stand_ins.called, "offload" in tools)
        self.assertEqual(bool(splits), "micro" in tools)
        for split in splits:
          self.assertTakesPasses(split, 2 if build in _COUPLES_EXAMPLES else 1)
        if in_session:
          self.assertEqual("_XlaRun" in trainer.op_types, xla)

  def assertTakesPasses(self, plan, count):
    """The weights would not show a needless pass, or an op that is stuck."""
    stuck_ops = splitting_testlib.list_stuck_ops(plan)
    self.assertEqual(splitting_testlib.count_passes(plan), count, stuck_ops)
    if count == 1:
      self.assertEmpty(stuck_ops)

  def assertMovedAlike(self, got, want, start, tolerance):
    """Each variable moves well beyond rounding, and as in plain training."""
    self.assertEqual(got.keys(), want.keys())
    for name, before in start.items():
      change = np.abs(want[name] - before).max()
      rounding = 2 * np.spacing(np.abs(before).max())
      error = np.abs(got[name] - want[name]).max()
      if _HAS_NO_GRADIENT.search(name):
        self.assertLess(error, 1e-7, name)
      else:
        self.assertGreater(change, 20 * rounding, name)
        self.assertLess(error, tolerance * change + rounding, name)
