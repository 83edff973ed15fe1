"""Real models with oneDNN off."""

import os

os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"

from absl.testing import absltest
import keras_models_testlib as keras_models
import real_models_testlib as lib
from real_models_testlib import BOTH, EVERY_TOOL, MICRO, RECOMPUTE, WINDOW
import session_models_testlib as session_models

TOOLS = {
  keras_models.hub_gpt2: [WINDOW, BOTH],
  keras_models.hub_llama_with_lora: [MICRO],
  keras_models.hub_bert_classifier: [RECOMPUTE],
  keras_models.hub_vit: [WINDOW],
  keras_models.hub_bart: [MICRO],
  keras_models.transformers_gpt2: [WINDOW, BOTH],
  keras_models.transformers_bert_classifier: [RECOMPUTE],
  keras_models.recommenders_dlrm: EVERY_TOOL,
  keras_models.vgg16: [WINDOW, RECOMPUTE],
  keras_models.mobilenet_with_batch_norm: [RECOMPUTE],
  keras_models.resnet_with_frozen_batch_norm: [MICRO],
  keras_models.u_net: EVERY_TOOL,
  keras_models.simclr: [MICRO],
  session_models.convnet_with_biases: EVERY_TOOL,
  session_models.slim_resnet_with_batch_norm: [RECOMPUTE],
  session_models.slim_resnet_with_frozen_batch_norm: [MICRO],
  session_models.bert: [WINDOW, BOTH],
}


class RealModelsTest(lib.TestCase):
  @lib.each_of(TOOLS)
  def test_the_weights_are_those_of_plain_sgd(self, build, tools):
    self.assertTrainsAsPlain(build, tools, onednn=False)


if __name__ == "__main__":
  absltest.main()
