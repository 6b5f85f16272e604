"""The entry point through which lmms-eval finds `--model tokeneng`. It is imported at each of its starts."""

from lmms_eval.models.registry_v2 import ModelManifest

MANIFEST = ModelManifest("tokeneng", simple_class_path="tokeneng.evaluation.lmms_model.Tokeneng")
