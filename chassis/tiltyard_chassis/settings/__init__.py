"""Settings are one flat set, from `TILTYARD_*` variables, a TOML file, a preset and defaults."""

from pydantic import ConfigDict

from tiltyard_chassis.settings.core import BusSettings, CoreSettings
from tiltyard_chassis.settings.deploy import (
    AdmissionSettings,
    DeploySettings,
    KServeSettings,
    ReaperSettings,
)
from tiltyard_chassis.settings.endpoints import EndpointSettings
from tiltyard_chassis.settings.evaluation import EvaluationSettings
from tiltyard_chassis.settings.fidelity import FidelitySettings
from tiltyard_chassis.settings.gateway import ChatSettings, GatewaySettings
from tiltyard_chassis.settings.quantizer import QuantizerSettings
from tiltyard_chassis.settings.ratings import RatingsSettings, RetirementSettings
from tiltyard_chassis.settings.s3 import S3Settings
from tiltyard_chassis.settings.safety import SafetySettings
from tiltyard_chassis.settings.sources import gather
from tiltyard_chassis.settings.stress import StressSettings
from tiltyard_chassis.settings.webhooks import WebhookSettings


class Settings(
    CoreSettings,
    BusSettings,
    AdmissionSettings,
    QuantizerSettings,
    DeploySettings,
    S3Settings,
    KServeSettings,
    ChatSettings,
    EndpointSettings,
    StressSettings,
    FidelitySettings,
    SafetySettings,
    EvaluationSettings,
    RatingsSettings,
    RetirementSettings,
    ReaperSettings,
    WebhookSettings,
    GatewaySettings,
):
    """The constructor reads nothing; `load_settings` reads the environment and the file."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())


def load_settings(**given: object) -> Settings:
    """Loads the settings. Arguments other than None override variables, which override the file."""
    return gather(Settings, {name: value for name, value in given.items() if value is not None})
