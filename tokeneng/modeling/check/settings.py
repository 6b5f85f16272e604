"""The self-check's settings, alone or after another method's."""

import math
from dataclasses import dataclass, make_dataclass
from typing import ClassVar

from ..settings import GuardedSettings, Settings, setting


@dataclass(frozen=True)
class CheckSettings(GuardedSettings):
    method: ClassVar[str] = "check"
    checks: ClassVar[bool] = True

    threshold: float = setting(0.0, float, "a thing is denied if its log-odds are below this", low=-math.inf)
    share: float = setting(0.2, float, "the share of things that calibration sets the threshold to deny", high=1)
    page_threshold: float = setting(
        2.0, float, "above these log-odds an image is a page, and left alone", low=-math.inf
    )
    count_weight: float = setting(0.0, float, "the weight, beside its yes or no, of the model's count of a thing")
    margin: float = setting(0.0, float, "a denial by less than this cannot cost a thing that is confirmed by more")


def followed_by_check(settings_class: type[Settings]) -> type[Settings]:
    if settings_class is Settings:
        return CheckSettings
    name = settings_class.__name__.replace("Settings", "CheckSettings")
    namespace = {"method": f"{settings_class.method}+check"}
    return make_dataclass(name, [], bases=(CheckSettings, settings_class), namespace=namespace, frozen=True)
