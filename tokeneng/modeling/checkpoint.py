"""The classes that config.json names.

The exporter puts a method, a way to generate and a family in place of the aliases, and renames the classes after them.
"""

from transformers import GenerationMixin
from transformers import PreTrainedConfig as FamilyConfig

from .compat import inherit_key_names
from .generation import Generation as ChosenGeneration
from .method import Method as ChosenMethod
from .model import MitigatedModel as FamilyModel
from .model import MitigationConfig


class ExportConfig(MitigationConfig, FamilyConfig):
    """A model type of its own keeps Auto classes from loading the weights as the plain model."""

    model_type = "export_type"


class ExportModel(ChosenGeneration, FamilyModel, GenerationMixin):
    """Without the last base in plain sight, Auto classes would make a subclass that cannot be pickled."""

    config_class = ExportConfig
    method_class = ChosenMethod
    settings_class = ChosenGeneration.extend_settings(ChosenMethod.settings_class)


inherit_key_names(ExportModel)
# With these, `save_pretrained` writes this file beside the weights.
ExportConfig.register_for_auto_class()
ExportModel.register_for_auto_class("AutoModelForImageTextToText")
