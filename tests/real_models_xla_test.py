"""Real models under XLA: `jit_compile` in Keras, and auto-clustering."""

import os

os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"
os.environ["TF_XLA_FLAGS"] = "--tf_xla_cpu_global_jit"

from absl.testing import absltest
import keras_models_testlib as keras_models
import real_models_testlib as lib
from real_models_testlib import BOTH, EVERY_TOOL, MICRO, RECOMPUTE, WINDOW
import session_models_testlib as session_models

TOOLS = {
  keras_models.hub_gpt2: EVERY_TOOL,
  keras_models.hub_llama_with_lora: [BOTH],
  keras_models.hub_bert_classifier: [MICRO],
  keras_models.hub_vit: [RECOMPUTE],
  keras_models.hub_bart: [WINDOW],
  keras_models.transformers_gpt2: [WINDOW, BOTH],
  keras_models.recommenders_dlrm: EVERY_TOOL,
  keras_models.vgg16: [WINDOW],
  keras_models.mobilenet_with_batch_norm: [RECOMPUTE],
  keras_models.resnet_with_frozen_batch_norm: [MICRO],
  keras_models.u_net: [BOTH],
  keras_models.recommenders_retrieval: [MICRO],
  keras_models.simclr: [BOTH],
  keras_models.u_net_with_dice: [MICRO],
  session_models.convnet_with_biases: EVERY_TOOL,
  session_models.slim_resnet_with_batch_norm: [RECOMPUTE],
  session_models.bert: [WINDOW, BOTH],
}


class RealModelsTest(lib.TestCase):
  @lib.each_of(TOOLS)
  def test_the_weights_are_those_of_plain_sgd(self, build, tools):
    self.assertTrainsAsPlain(build, tools, onednn=True, xla=True)


if __name__ == "__main__":
  absltest.main()
