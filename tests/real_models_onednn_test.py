"""Real models with oneDNN on, as most servers have it: every tool on each."""

import os

os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"

from absl.testing import absltest
import keras_models_testlib as keras_models
import real_models_testlib as lib
from real_models_testlib import BOTH, EVERY_TOOL, MICRO, OFFLOAD, RECOMPUTE
import session_models_testlib as session_models

TOOLS = {
  keras_models.hub_gpt2: [*EVERY_TOOL, OFFLOAD],
  keras_models.hub_llama_with_lora: EVERY_TOOL,
  keras_models.hub_bert_classifier: EVERY_TOOL,
  keras_models.hub_vit: EVERY_TOOL,
  keras_models.hub_bart: EVERY_TOOL,
  keras_models.transformers_gpt2: EVERY_TOOL,
  keras_models.transformers_bert_classifier: EVERY_TOOL,
  keras_models.recommenders_dlrm: [*EVERY_TOOL, OFFLOAD],
  keras_models.vgg16: EVERY_TOOL,
  keras_models.resnet_with_frozen_batch_norm: EVERY_TOOL,
  keras_models.u_net: EVERY_TOOL,
  session_models.convnet_with_biases: EVERY_TOOL,
  session_models.slim_resnet_with_frozen_batch_norm: EVERY_TOOL,
  session_models.bert: [*EVERY_TOOL, OFFLOAD],
  # Accumulation is not exact for a loss that couples examples.
  keras_models.recommenders_retrieval: [MICRO],
  keras_models.simclr: [MICRO],
  keras_models.u_net_with_dice: [MICRO, BOTH],
  # Only recomputation is exact with batch norm in training mode.
  keras_models.mobilenet_with_batch_norm: [RECOMPUTE],
  session_models.slim_resnet_with_batch_norm: [RECOMPUTE],
}


class RealModelsTest(lib.TestCase):
  @lib.each_of(TOOLS)
  def test_the_weights_are_those_of_plain_sgd(self, build, tools):
    self.assertTrainsAsPlain(build, tools, onednn=True)


if __name__ == "__main__":
  absltest.main()
